#include <math.h>

/* log(1 + e^x), without overflow. Kernels see these two as one function, mymath.softplus. */
float softplusf(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }
double softplus(double x) { return fmax(x, 0) + log1p(exp(-fabs(x))); }

/* A kernel gets what is written through pointers as a tuple. */
void to_polar(float x, float y, float *radius, float *angle) {
    *radius = hypotf(x, y);
    *angle = atan2f(y, x);
}

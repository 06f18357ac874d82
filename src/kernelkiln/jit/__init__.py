"""Just-in-time compiling of ordinary Triton calls, for development. Private."""

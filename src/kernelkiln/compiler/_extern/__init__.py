"""Device libraries: reading them, writing their stubs, and the math that all back ends share."""

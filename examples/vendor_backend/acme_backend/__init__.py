"""The Acme back end for kernelkiln."""

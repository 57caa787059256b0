"""ConvRNN's time loop: in C++ for the built-in encoder on the CPU, and otherwise on torch's convolutions."""

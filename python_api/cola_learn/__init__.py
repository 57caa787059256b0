"""Tasks, data sets, estimators and the command, on top of cola_kernels."""

"""Fused kernels that train recurrent and spiking networks online."""

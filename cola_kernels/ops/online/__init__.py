"""An online net's time loop. `call` hands it to a back end, and `operators` lets torch.compile trace that."""

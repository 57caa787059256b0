"""The fixed numbers of the update that ends a window. reference/optimizer.py has the equations."""

BETAS = 0.9, 0.99
EPS = 1e-8
# Adam first scales the whole gradient down to this norm, as torch's clip_grad_norm_ does.
MOST_NORM = 1.0
CLIP_EPS = 1e-6
# A constant that is learnt as sigmoid(p) moves p by at most this in a step, so that its exponential stays finite.
MOST_LOGIT_STEP = 30.0

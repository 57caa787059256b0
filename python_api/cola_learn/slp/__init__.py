"""The slp-mnist task, its analyses and SLPClassifier, on top of `ck.slp.Network`."""

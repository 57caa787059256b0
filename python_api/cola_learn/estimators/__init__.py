"""Estimators in scikit-learn's style. Import them from `cola_learn`."""

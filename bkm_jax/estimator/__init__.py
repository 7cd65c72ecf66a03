"""The scikit-learn estimators: a classifier, a regressor and a survival model."""

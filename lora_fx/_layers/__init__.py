"""The formula for one layer and one adapter, and a rule for each kind of layer."""

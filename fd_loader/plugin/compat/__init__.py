"""What `load_weight_utils` needs beyond the core, to behave like FastDeploy's module."""

"""What `load_weight_utils` needs beyond the core, to keep the habits of FastDeploy's module."""

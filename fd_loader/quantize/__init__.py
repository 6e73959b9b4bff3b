"""Quantizers that give the bytes a FastDeploy server computes for itself."""

"""Mixture of experts (MoE): routing, and the experts' matmuls."""

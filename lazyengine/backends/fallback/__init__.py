"""The backend for every other model: transformers' own modules, with our sampler."""

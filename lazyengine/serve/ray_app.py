"""The builder that Ray's config files name. Its import path is public."""

# No postponed annotations: Ray reads the class of `build`'s argument from its signature.
from ray import serve

from lazyengine.serve.ray.application import Arguments, build_application


def build(arguments: Arguments) -> serve.Application:
    """The application that ``docs/ray.md`` describes. It also takes its arguments as a dict."""
    return build_application(Arguments.model_validate(arguments))

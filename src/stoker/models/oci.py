"""The old place of these names, until their importers have moved."""

from stoker.models.manifests import parse_manifest, registry_form

__all__ = ["parse_manifest", "registry_form"]

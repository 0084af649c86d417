# FORWARD
from coursekit.publishing.glossary import setup

__all__ = ["setup"]

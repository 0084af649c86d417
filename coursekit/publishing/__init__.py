"""What an author runs: `python -m coursekit.publishing` generates the notebooks, builds the site and serves both.

This module needs only the standard library, because GPU nodes run the solutions without Jupyter.
"""

from coursekit.publishing.computed_numbers import record_numbers

__all__ = ["record_numbers"]

"""An OTLP sidecar that spends a fixed evaluation budget on the agent turns that show what is broken.

The public interface is the command, its settings, its routes and its metrics. Of the Python
package only `__version__` is public; every module is internal and may change in any release.
"""

from importlib.metadata import version

__all__ = ["__version__"]
__version__ = version("otel-eval-forwarder")

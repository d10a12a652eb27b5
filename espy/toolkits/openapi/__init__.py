"""Tools for any HTTP API that has an OpenAPI 3 or Swagger 2 spec."""

from espy.toolkits.openapi.toolkit import OpenAPIToolkit

__all__ = ["OpenAPIToolkit"]

"""A name for this code and its available back ends, which an op carries into a graph as an unused argument.

torch.compile's cache on disk knows an op by name and arguments alone. Without the tag it would replay what
an earlier installation traced: its choice of back end, its reference and its kernels' schemas.
Dynamo runs an import instead of tracing it, so this module is imported only there, and the tag is a constant.
"""

from dpr_kernels.dispatch.availability import backends, installation_digest

TAG = " ".join([installation_digest(), *(name for name, status in backends().items() if status)])

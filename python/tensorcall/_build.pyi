# The build writes this module.

VERSION: str
TORCH_VERSION: str

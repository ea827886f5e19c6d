"""What the gateway, Ray's driver and the nodes say to each other. All run one version."""

from dataclasses import dataclass

from stoker.server.config import ServeConfig

OWNER_HEADER = "X-Stoker-Owner"
MANAGES_HEADER = "X-Stoker-Manages"
DOES_NOT_FIT_HEADER = "X-Stoker-Does-Not-Fit"
STATUS_PATH = "/stoker/node"


@dataclass(frozen=True)
class ClusterOptions:
    ray_address: str | None = None
    """None starts a Ray cluster on this machine."""
    nodes: int | None = None
    """None is one on each Ray node that can take one."""
    gpus: int = 0


@dataclass(frozen=True)
class Deployment:
    application: str
    shape: ClusterOptions
    config: ServeConfig
    """Its only API key is the gateway's own, made for this run."""
    version: str


@dataclass(frozen=True)
class NodeAddress:
    name: str
    url: str = ""
    """Empty until it listens."""
    fingerprint: bytes = b""
    """Of its certificate."""
    failure: str = ""


@dataclass(frozen=True)
class Roster:
    wanted: int = 0
    contacts: tuple[NodeAddress, ...] = ()
    failure: str = ""


@dataclass(frozen=True)
class LogLine:
    level: int
    message: str
    fields: dict[str, object]


@dataclass(frozen=True)
class NodeStatus:
    is_ready: bool
    stored: frozenset[str]
    slots: dict[str, int]
    """Of each model that is loaded, and 0 for one that is loading."""
    log: tuple[LogLine, ...] = ()
    """Since the last report."""

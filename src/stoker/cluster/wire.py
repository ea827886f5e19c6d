"""What the gateway, Ray's driver and the nodes say to each other. All run one version."""

from dataclasses import dataclass

from stoker.server.config import ServeConfig

OWNER_HEADER = "X-Stoker-Owner"
MANAGES_HEADER = "X-Stoker-Manages"
DOES_NOT_FIT_HEADER = "X-Stoker-Does-Not-Fit"
STATUS_PATH = "/stoker/node"


@dataclass(frozen=True)
class ClusterOptions:
    """The flags of `stoker cluster`."""

    ray_address: str | None = None
    """None starts a Ray cluster on this machine."""
    nodes: int | None = None
    """None is one on each Ray node that can take one."""
    gpus: int = 0


@dataclass(frozen=True)
class Deployment:
    """What the gateway asks Ray's driver to run on every node."""

    application: str
    options: ClusterOptions
    config: ServeConfig
    """Its only API key is the gateway's own, made for this run."""
    version: str


@dataclass(frozen=True)
class NodeContact:
    """How to reach a node, or why it has failed. It travels through Ray."""

    name: str
    url: str = ""
    """It is empty until the node listens."""
    fingerprint: bytes = b""
    """The SHA-256 of its certificate."""
    failure: str = ""


@dataclass(frozen=True)
class Roster:
    """The nodes that Ray knows of, or why the deployment has failed."""

    wanted: int = 0
    contacts: tuple[NodeContact, ...] = ()
    failure: str = ""


@dataclass(frozen=True)
class LogLine:
    level: int
    message: str
    fields: dict[str, object]


@dataclass(frozen=True)
class NodeStatus:
    """A node's answer to the gateway's poll."""

    is_ready: bool
    stored: frozenset[str]
    """The `model_key` of each model that it has."""
    slots: dict[str, int]
    """The slots of each model that is loaded, and 0 for one that is loading."""
    log: tuple[LogLine, ...] = ()
    """The lines since the last poll."""

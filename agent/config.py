"""The settings. `config.example.toml` documents each one, and a test keeps the two in step."""

import dataclasses
import os
import re
import socket
from collections.abc import Sequence
from ipaddress import IPv4Network
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args, get_origin, get_type_hints
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsError

from agent.containers.images import PullPolicy
from agent.protocol.devices import DeviceOptions
from agent.protocol.endpoint import Endpoint, endpoint, is_loopback, read_token
from agent.protocol.errors import UsageError, did_you_mean
from agent.protocol.grants import Grants
from agent.protocol.health import HealthOptions
from agent.protocol.messages import HaltWhen, Name
from agent.protocol.metrics import MAX_SEND_SECONDS
from agent.protocol.origins import REPOSITORY_PATTERN
from agent.protocol.places import TOKEN, default_state_dir, find_config, read_config

_KEY = re.compile(r""""[^"]*"|'[^']*'|[\w-]+""")


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise ValueError("it must be HOST:PORT, such as 127.0.0.1:9464")
    return host.strip("[]"), int(port)


def _address(address: str) -> str:
    split_address(address)
    return address


def _postgres(url: str) -> str:
    if not url.startswith(("postgresql://", "postgres://")):
        raise ValueError("it must start with postgresql://. For SQLite, leave it out")
    return url


def _server(url: str) -> str:
    if not re.fullmatch(r"https?://[^/@?#\s]+(/[^?#\s]*)?", url):
        raise ValueError("it must be the server's address, such as https://gitea.example")
    return url.rstrip("/")


def _allowed(entry: str) -> str:
    if not re.fullmatch(f"user:.+|repo:{REPOSITORY_PATTERN}", entry):
        raise ValueError("each entry must be user:NAME, repo:OWNER/NAME or repo:OWNER/*")
    return entry


def _release(version: str) -> str:
    if not re.fullmatch(r"latest|v?[0-9]+\.[0-9]+\.[0-9]+", version := version.lower()):
        raise ValueError('it must be "latest" or a release, such as "2.336.0"')
    return version.removeprefix("v")


def _github(url: str) -> str:
    url = url.rstrip("/").removesuffix(".git")
    form = r"(https://[\w.-]+|http://(127\.0\.0\.1|localhost))(:[0-9]{1,5})?(/[\w.-]+){1,2}"
    if not re.fullmatch(form, url, re.ASCII):
        raise ValueError("it must be https://HOST/ORG, or end in OWNER/REPO or enterprises/NAME")
    _ = urlsplit(url).port  # which raises for one that is too large
    return url


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


Release = Annotated[str, AfterValidator(_release)]
Address = Annotated[str, AfterValidator(_address)]
Location = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Host(Section):
    name: Name = Field(default_factory=socket.gethostname)
    root: Location = Path("/")
    labels: list[str] = []
    max_jobs: PositiveInt = 8
    grants: Grants = Grants()


class Containers(Section):
    default_image: str = "ubuntu:24.04"
    pull: PullPolicy = "missing"
    network: Literal["bridge", "none"] = "bridge"
    image_aliases: dict[str, str] = {}
    blocked_ranges: list[IPv4Network] = [IPv4Network("169.254.0.0/16")]
    waive_block: bool = False


class Disk(Section):
    clean_below: ByteSize | None = None
    stop_below: ByteSize | None = None
    recent_minutes: NonNegativeFloat = 30
    check_seconds: PositiveFloat = 10
    engine_dir: Location | None = None


class Jobs(Section):
    max_log_size: ByteSize = ByteSize(1 << 30)
    no_output_minutes: NonNegativeFloat = 120
    interrupt_seconds: NonNegativeFloat = 7.5
    terminate_seconds: NonNegativeFloat = 2.5


class Halt(Section):
    arrive_seconds: PositiveFloat = 600
    return_seconds: PositiveFloat = 900
    leave_seconds: NonNegativeFloat = 30
    idle_seconds: PositiveFloat = 1800
    max_seconds: PositiveFloat = 4 * 3600
    warn_seconds: PositiveFloat = 120
    extend_minutes: PositiveFloat = 30
    max_jobs: NonNegativeInt = 4
    secrets: bool = False


class Actions(Section):
    base_url: str = "https://github.com"
    overrides: dict[str, Location] = {}
    node: dict[str, Location] = {}
    node_url: str = "https://nodejs.org/dist"
    tool_cache: Location | None = None


class Runner(Section):
    version: Release = "latest"
    sha256: dict[Release, Annotated[str, Field(pattern=r"^[0-9a-fA-F]{64}$")]] = {}
    releases_url: str = "https://api.github.com/repos/actions/runner/releases"
    download_url: str = "https://github.com/actions/runner/releases/download"
    folder: Location | None = None
    connect_seconds: PositiveFloat = 120


class Storage(Section):
    run_days: PositiveFloat = 90
    artifact_days: PositiveFloat = 90
    cache_days: PositiveFloat = 7
    cache_size: ByteSize = ByteSize(50 << 30)
    max_upload_size: ByteSize = ByteSize(50 << 30)


class Metrics(Section):
    listen: Address = "127.0.0.1:9464"
    send_seconds: float = Field(default=15, gt=0, le=MAX_SEND_SECONDS)


class Hub(Section):
    url: str | None = None
    token_file: Location | None = None
    ca_file: Location | None = None
    tls_proxy: bool = False
    listen: Address | None = None
    public_url: str | None = None
    tls_cert: Location | None = None
    tls_key: Location | None = None
    database: Annotated[str, AfterValidator(_postgres)] | None = Field(default=None, repr=False)
    blobs: str | None = None
    key_file: Location | None = None
    host_timeout_seconds: float = Field(default=300, ge=2)


class Gitea(Section):
    url: Annotated[str, AfterValidator(_server)] | None = None
    token_file: Location | None = None
    ca_file: Location | None = None
    plain_http: bool = False
    labels: list[str] = ["self-hosted", "linux", "Linux", "x64", "X64"]
    poll_seconds: float = Field(default=0.25, ge=0.05)

    @model_validator(mode="after")
    def _is_private(self) -> Self:
        url = urlsplit(self.url or "")
        if url.scheme == "http" and not (self.plain_http or is_loopback(url.hostname or "")):
            raise ValueError(
                "secrets would cross the network in the clear. Use https, or set plain_http if "
                "something else protects the way"
            )
        return self


class GitHub(Section):
    url: Annotated[str, AfterValidator(_github)] | None = None
    app_id: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None
    key_file: Location | None = None
    token_file: Location | None = None
    ca_file: Location | None = None
    runner_group: str = "default"
    idle_seconds: PositiveFloat = 300

    @model_validator(mode="after")
    def _has_a_credential(self) -> Self:
        if bool(self.app_id) != bool(self.key_file):
            raise ValueError("an App needs both app_id and key_file")
        if bool(self.url) != bool(self.key_file or self.token_file):
            raise ValueError("it needs url, with either app_id and key_file, or token_file")
        if self.key_file and "/enterprises/" in str(self.url).lower():
            raise ValueError("GitHub lets no App manage an enterprise's runners. Use token_file")
        return self


class Profile(Section):
    devices: Annotated[list[str], BeforeValidator(_listed)] = []
    image: str | None = None
    cpus: PositiveFloat | None = None
    memory: ByteSize | None = None
    halt: Annotated[list[HaltWhen], BeforeValidator(_listed)] = []
    priority: int = Field(default=0, ge=-100, le=100)
    reruns: int = Field(default=0, ge=0, le=10)
    github_labels: list[str] = ["self-hosted", "Linux", "X64"]
    grants: Grants = Grants()
    allow: list[Annotated[str, AfterValidator(_allowed)]] = []

    @model_validator(mode="after")
    def _grants_are_not_for_everyone(self) -> Self:
        if self.grants and not self.allow:
            raise ValueError(
                "a profile with grants must say who may use it: "
                'allow = ["user:NAME", "repo:OWNER/NAME"]'
            )
        return self


class Settings(BaseSettings, env_prefix="FLEET_", env_nested_delimiter="__"):
    state_dir: Location = Field(default_factory=default_state_dir)
    host: Host = Field(default_factory=Host)
    devices: DeviceOptions = DeviceOptions()
    health: HealthOptions = HealthOptions()
    containers: Containers = Containers()
    disk: Disk = Disk()
    jobs: Jobs = Jobs()
    halt: Halt = Halt()
    actions: Actions = Actions()
    runner: Runner = Runner()
    storage: Storage = Storage()
    metrics: Metrics = Metrics()
    hub: Hub = Hub()
    github: GitHub = GitHub()
    gitea: Gitea = Gitea()
    profiles: dict[str, Profile] = {}

    def hub_endpoint(self) -> Endpoint | None:
        """None where the hub is embedded."""
        if not self.hub.url:
            return None
        token = read_token(self.hub.token_file or self.state_dir / TOKEN)
        return endpoint(self.hub.url, token, self.hub.ca_file, self.hub.tls_proxy)

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return env_settings, init_settings


def load_settings(given: Path | None) -> Settings:
    file = find_config(given)
    values: dict[str, Any] = read_config(file)
    try:
        return Settings(**values)
    except SettingsError as error:
        # The library names only the section.
        section = "FLEET_" + str(error).split('"')[1].upper()
        names = " or ".join(name for name in os.environ if name.upper().startswith(section))
        raise UsageError(f'{names}: write a list or a table as JSON, such as ["a", "b"].') from None
    except ValidationError as error:
        text = file.read_text("utf-8-sig") if file else ""
        raise UsageError("\n".join(_explain(e, file, text) for e in error.errors())) from None


def _explain(error: ErrorDetails, file: Path | None, text: str) -> str:
    keys = [part for part in error["loc"] if isinstance(part, str)]
    name, variable = ".".join(keys), "FLEET_" + "__".join(keys).upper()
    place = variable if variable in os.environ else f"{file}:{_line_of(keys, text)}"
    if error["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        hint = did_you_mean(keys[-1], _known_keys(keys[:-1])) or " See config.example.toml."
        return f"{place}: there is no setting '{name}'.{hint}"
    cause = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"{place}: '{name}' is wrong: {cause}."


def _known_keys(table: Sequence[str]) -> list[str]:
    kind: Any = Settings
    for key in table:
        kind = get_args(kind)[1] if get_origin(kind) is dict else get_type_hints(kind)[key]
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return list(kind.model_fields)


def _line_of(keys: Sequence[str], text: str) -> int:
    """The first line that names the most of `keys`, since tomllib keeps no positions."""
    table: list[str] = []
    best = (0, -1)
    for number, line in enumerate(text.splitlines(), 1):
        if match := re.match(r"\s*\[+([^\]]+)\]|\s*([^=#]+)=", line):
            named = [part.strip("\"'") for part in re.findall(_KEY, match[0])]
            table, path = (named, named) if match[1] else (table, table + named)
            if all(ours == theirs for ours, theirs in zip(keys, path, strict=False)):
                best = max(best, (min(len(path), len(keys)), -number))
    return -best[1]

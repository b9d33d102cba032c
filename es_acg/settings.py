"""Configuration from environment variables. No other module reads an `ES_ACG_*` variable."""

import os
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    """The environment's settings. A variable that is not set gives an empty string or its default.

    Attributes:
        index: `ES_ACG_INDEX`, the default of `--index`.
        api_key: `ES_ACG_API_KEY`.
        username: `ES_ACG_USERNAME`.
        password: `ES_ACG_PASSWORD`.
        engine_ca_certs: `ES_ACG_CA_CERTS`, the CA file for TLS with the engine.
        web_ca_certs: `REQUESTS_CA_BUNDLE`, the CA file for TLS with web sites.
        contact: `ES_ACG_CONTACT`, which is appended to the crawler's User-Agent.
        cache_directory: `ES_ACG_CACHE`, where converted models and crawl frontiers are stored.
    """

    index: str
    api_key: str = field(repr=False)
    username: str
    password: str = field(repr=False)
    engine_ca_certs: str
    web_ca_certs: str
    contact: str
    cache_directory: Path


def read_settings() -> Settings:
    """Read the settings from the current environment."""
    environment = os.environ
    user_cache = environment.get("XDG_CACHE_HOME") or environment.get("LOCALAPPDATA")
    # Unlike Path.home(), this does not raise for a container's user that has no home directory.
    user_cache = user_cache or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Settings(
        index=environment.get("ES_ACG_INDEX") or "images.db",
        api_key=environment.get("ES_ACG_API_KEY", ""),
        username=environment.get("ES_ACG_USERNAME", ""),
        password=environment.get("ES_ACG_PASSWORD", ""),
        engine_ca_certs=environment.get("ES_ACG_CA_CERTS", ""),
        web_ca_certs=environment.get("REQUESTS_CA_BUNDLE", ""),
        contact=environment.get("ES_ACG_CONTACT", ""),
        cache_directory=Path(environment.get("ES_ACG_CACHE") or Path(user_cache, "es-acg")),
    )

"""The compose file as Compose reads it, and its commands against real servers. No image is built."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.engines import parametrize_engines
from tests.support.samples import create_populated_index
from tests.support.service import run_service

DOCKER_DIRECTORY = Path(__file__).parents[2] / "docker"
DOCKERFILE = (DOCKER_DIRECTORY / "Dockerfile").read_text()
PASSWORD = "chosen: by the user"


def run_compose_config(**variables):
    executable = shutil.which("docker-compose")
    if not executable:
        pytest.skip("docker-compose is not on PATH")
    command = [executable, "--env-file", ".env.example", "--profile", "jobs", "config", "--format", "json"]
    return subprocess.run(command, cwd=DOCKER_DIRECTORY, env=variables, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def services():
    result = run_compose_config(ELASTIC_PASSWORD=PASSWORD)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


def test_compose_config_without_a_password_fails():
    result = run_compose_config()
    assert result.returncode != 0
    assert "ELASTIC_PASSWORD" in result.stderr


def test_password_is_passed_to_the_engine_and_the_crawl_only(services):
    assert {name for name, service in services.items() if PASSWORD in json.dumps(service)} == {"elasticsearch", "crawl"}
    assert services["elasticsearch"]["environment"]["xpack.security.enabled"] == "true"


def test_only_the_service_publishes_a_port_and_on_loopback(services):
    published = [(name, port["host_ip"]) for name, service in services.items() for port in service.get("ports", ())]
    assert published == [("service", "127.0.0.1")]


def test_es_acg_containers_wait_for_the_engine_and_are_unprivileged(services):
    assert int(re.findall(r"^USER (\d+)$", DOCKERFILE, re.MULTILINE)[-1]) > 0
    for service in services["service"], services["crawl"]:
        assert Path(service["build"]["context"], service["build"]["dockerfile"]).read_text() == DOCKERFILE
        assert service["depends_on"]["elasticsearch"]["condition"] == "service_healthy"
        assert (service["read_only"], service["cap_drop"], service.get("user")) == (True, ["ALL"], None)


def test_image_health_check_passes_only_while_the_service_runs(services, tmp_path):
    _, *health_check = json.loads(re.search(r"^HEALTHCHECK .*\n +CMD (.*)", DOCKERFILE, re.MULTILINE)[1])

    def is_healthy(url):
        command = [sys.executable, *(part.replace("http://127.0.0.1:8200", url) for part in health_check)]
        return subprocess.run(command, capture_output=True, check=False).returncode == 0

    _, *options = services["service"]["command"]
    with (
        create_populated_index("embedded", tmp_path, size=12) as target,
        run_service(target, *options, "--host", "127.0.0.1") as service,
    ):
        assert is_healthy(service.url)
    assert not is_healthy(service.url)


@parametrize_engines("es9")
def test_engine_health_check_with_a_wrong_password_fails(services, engine):
    user, password = engine.auth
    _, health_check = services["elasticsearch"]["healthcheck"]["test"]
    health_check = (
        health_check.replace("$$", "$").replace("elastic:", f"{user}:").replace("http://127.0.0.1:9200", engine.url)
    )
    runs = [
        subprocess.run(
            health_check, shell=True, env=os.environ | {"ELASTIC_PASSWORD": candidate}, capture_output=True, check=False
        )
        for candidate in (password, "another")
    ]
    assert [run.returncode == 0 for run in runs] == [True, False]

"""What a child process inherits."""

import pytest

from draftgate.processes.environment import for_child


def links(service):
    """As Kubernetes documents them, for a Service with the port 8000 named http."""
    name, address = service.upper().replace("-", "_"), "tcp://10.0.0.11:8000"
    return {
        f"{name}_SERVICE_HOST": "10.0.0.11",
        f"{name}_SERVICE_PORT": "8000",
        f"{name}_SERVICE_PORT_HTTP": "8000",
        f"{name}_PORT": address,
        f"{name}_PORT_8000_TCP": address,
        f"{name}_PORT_8000_TCP_PROTO": "tcp",
        f"{name}_PORT_8000_TCP_PORT": "8000",
        f"{name}_PORT_8000_TCP_ADDR": "10.0.0.11",
    }


def inherited(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return variables.keys() & for_child({}).keys()


@pytest.mark.parametrize("service", ["vllm", "vllm-dp-master", "vllm-router"])
def test_a_service_named_like_vllm_sets_none_of_its_variables(monkeypatch, service):
    assert inherited(monkeypatch, links(service)) == set()


def test_another_service_can_still_be_found_but_sets_no_port(monkeypatch):
    assert inherited(monkeypatch, links("master")) == links("master").keys() - {"MASTER_PORT"}


def test_the_users_own_ports_and_addresses_stay(monkeypatch):
    own = {"VLLM_PORT": "5600", "VLLM_DP_MASTER_PORT": "5601", "CACHE_URL": "tcp://cache:1"}
    assert inherited(monkeypatch, own) == own.keys()

"""Finding this host's addresses, in a network namespace with known ones."""

import subprocess

import pytest

from stagewire import StagewireError
from stagewire.addresses import addresses_on, main_address


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


def address_on(interface, pod_host):
    return addresses_on([interface], pod_host)[interface]


def test_an_address_is_chosen_by_its_family_and_never_needs_a_zone(own_network):
    ip("link add nic0 type veth peer name nic1")
    ip("address add fe80::1/64 dev nic0")
    assert main_address() == "127.0.0.1"
    with pytest.raises(StagewireError, match="nic0, which has no address"):
        address_on("nic0", "::1")

    ip("address add fd00::1/64 dev nic0")
    assert main_address() == address_on("nic0", "127.0.0.1") == "fd00::1"

    ip("address add 10.9.0.1/24 dev nic0")
    assert main_address() == address_on("nic0", "127.0.0.1") == "10.9.0.1"
    assert address_on("nic0", "::1") == "fd00::1"

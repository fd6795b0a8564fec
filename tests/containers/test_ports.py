import pytest

from agent.containers.ports import Port, assign_ports, parse_ports


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("5432", [(0, 5432, "tcp")]),
        ("8080:80/TCP", [(8080, 80, "tcp")]),
        ("127.0.0.1:53:53/udp", [(53, 53, "udp")]),
        ("127.0.0.1::80", [(0, 80, "tcp")]),
        ("[::1]:1-2:3-4", [(1, 3, "tcp"), (2, 4, "tcp")]),
        ("3-4", [(0, 3, "tcp"), (0, 4, "tcp")]),
    ],
)
def test_ports_are_read_as_docker_reads_them(text, expected):
    assert parse_ports(text) == expected


@pytest.mark.parametrize("text", ["http", "0", "65536:1", "5-4", "1:2-3", "80:", "80/sctp"])
def test_a_bad_port_is_refused(text):
    with pytest.raises(ValueError, match=r"PORT|ports go|ranges differ"):
        parse_ports(text)


def test_open_ports_are_picked_around_the_fixed_ones():
    wanted = [Port(0, 80, "tcp"), Port(61000, 80, "tcp"), Port(0, 80, "tcp")]
    assert [port.outer for port in assign_ports(wanted)] == [61001, 61000, 61002]


@pytest.mark.parametrize(("text", "cause"), [("80:80", "80 is published twice"), ("1-101", "200")])
def test_ports_that_cannot_all_be_published_are_refused(text, cause):
    with pytest.raises(ValueError, match=cause):
        assign_ports(parse_ports(text) * 2)

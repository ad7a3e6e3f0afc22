"""What the Debian package holds, and the broker under the system call filters that we ship."""

import json
import os
import re
import shlex
import socket
import subprocess
from pathlib import Path

import pyseccomp as seccomp
import pytest

PACKAGING = Path(__file__).resolve().parents[2] / "packaging"


def output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    variables = {"CARGO_TARGET_DIR": str(folder), "DPKG_DEB_COMPRESSOR_TYPE": "none"}
    package = output(PACKAGING / "build-deb", os.environ["BINARIES"], env=os.environ | variables).strip()
    output("dpkg-deb", "--extract", package, folder / "tree")
    return folder / "tree"


def calls_in(name):
    """A system call, or the members of one of systemd's groups of them."""
    if not name.startswith("@"):
        return {name}
    members = re.findall(r"^ +([@\w-]+)$", output("systemd-analyze", "syscall-filter", name), re.MULTILINE)
    return set().union(*map(calls_in, members))


def allow(rules, names, *conditions):
    for name in names:
        # Both lists also name calls that only other processors or newer kernels have.
        if seccomp.resolve_syscall(seccomp.Arch.NATIVE, name) >= 0:
            rules.add_rule(seccomp.ALLOW, name, *conditions)


# Both filters kill where the real ones return EPERM, so that no refused call goes unnoticed.
def service_filter():
    allowed = set()
    unit = (PACKAGING / "leveret.service").read_text()
    for negated, names in re.findall(r"^SystemCallFilter=(~?)(.*)", unit, re.MULTILINE):
        calls = set().union(*map(calls_in, names.split()))
        allowed = allowed - calls if negated else allowed | calls
    rules = seccomp.SyscallFilter(seccomp.KILL_PROCESS)
    allow(rules, allowed)
    return rules


def container_filter():
    rules = seccomp.SyscallFilter(seccomp.KILL_PROCESS)
    for rule in json.loads((PACKAGING / "seccomp.json").read_text())["syscalls"]:
        if rule["action"] == "SCMP_ACT_ERRNO":
            rules.add_rule(seccomp.ERRNO(rule["errnoRet"]), *rule["names"])
        else:
            masks = [(it["index"], it["value"], it["valueTwo"]) for it in rule.get("args", [])]
            allow(rules, rule["names"], *(seccomp.Arg(at, seccomp.MASKED_EQ, *rest) for at, *rest in masks))
    return rules


def reload_command(pid):
    """The unit's, which may count on nothing but the shell."""
    line = re.search(r"^ExecReload=(/bin/sh .*)", (PACKAGING / "leveret.service").read_text(), re.MULTILINE)[
        1
    ]
    return shlex.split(line.replace("${MAINPID}", str(pid)))


@pytest.mark.parametrize("make_filter", [service_filter, container_filter])
def test_the_broker_reports_ready_works_and_stops_under_the_filter(tree, tmp_path, make_filter):
    leveret, loadgen = tree / "usr/bin/leveret", tree / "usr/bin/leveret-loadgen"
    confined = {
        "preexec_fn": make_filter().load,
        "env": {"LEVERET_DATA_DIR": str(tmp_path / "data"), "NOTIFY_SOCKET": str(tmp_path / "notify")},
    }
    serve = [leveret, "serve", "--config", tree / "etc/leveret/rabbitmq.conf"]
    serve += ["--amqp-listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0"]
    systemd = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    systemd.bind(str(tmp_path / "notify"))
    systemd.settimeout(60)
    # The second start has a backlog to recover, and to share out anew.
    for options in [[], ["--shards", "3"]]:
        broker = subprocess.Popen(serve + options, stdout=subprocess.PIPE, text=True, **confined)
        try:
            assert systemd.recv(100) == b"READY=1\n"
            assert "Listener" in output(leveret, "status", **confined)
            run = [loadgen, "run", "--url", broker.stdout.readline().split()[-1]]
            run += ["--size", "64KiB", "--messages", "1000", "--persistent"]
            output(*run, "--backlog", **confined)
            output(*run, "--confirms", "100", "--consumers", "0", "--keep", **confined)
            output(
                *reload_command(broker.pid), preexec_fn=confined["preexec_fn"], env={"PATH": str(tmp_path)}
            )
            broker.terminate()
            assert broker.wait() == 0
            assert systemd.recv(100) == b"STOPPING=1\n"
        finally:
            broker.kill()
            broker.communicate()
    assert json.loads(output(leveret, "check", "--json", **confined))["records"] == 2000


def test_systemd_finds_nothing_wrong_with_the_unit_and_rates_it_confined(tree):
    unit = tree / "lib/systemd/system/leveret.service"
    copy = tree.parent / unit.name
    copy.write_text(unit.read_text().replace("ExecStart=", f"ExecStart={tree}"))
    assert output("systemd-analyze", "verify", "--man=no", copy, stderr=subprocess.STDOUT) == ""
    output("systemd-analyze", "security", "--offline=true", "--threshold=20", unit)


def test_every_example_in_the_configuration_is_a_setting_that_has_an_effect(tree, tmp_path):
    text = (tree / "etc/leveret/rabbitmq.conf").read_text()
    (tmp_path / "all.conf").write_text(re.sub(r"^# ", "", text, flags=re.MULTILINE))
    shown = output(tree / "usr/bin/leveret", "serve", "--config", tmp_path / "all.conf", "--print-config")
    assert "[::]:5671" in shown
    assert re.search(r"^Without effect +-$", shown, re.MULTILINE)


def test_every_link_in_the_documentation_leads_to_a_file_of_the_package(tree):
    pages = (tree / "usr/share/doc/leveret").rglob("*.md")
    links = [page.parent / to for page in pages for to in re.findall(r"\]\(([^:#)]+)[#)]", page.read_text())]
    assert len(links) > 50
    assert [link for link in links if not link.exists()] == []


def test_each_crate_has_its_licence_texts_and_its_source(tree):
    listing, *texts = re.split(r"=+ Text \d+ =+\n", (tree / "usr/share/doc/leveret/copyright").read_text())
    entries = re.findall(r"^(\S+) \S+: .+\n  Source: https?://.+\n  Texts: (.+)", listing, re.MULTILINE)
    found = {name: "".join(texts[int(it) - 1] for it in numbers.split(",")) for name, numbers in entries}
    assert len(entries) == listing.count("Source:") > 100
    assert "Mozilla Public License" in found["bitmaps"]
    assert "Permission is hereby granted" in found["libmimalloc-sys"]
    assert "Datadog" in found["glommio-ng"]
    assert str(Path.home() / ".cargo") not in listing


@pytest.mark.parametrize(
    ("program", "command", "option"),
    [("leveret", "queue-peek", "truncate"), ("leveret-loadgen", "run", "prefetch")],
)
def test_options_are_in_the_manual_and_the_completions(tree, program, command, option):
    share = tree / "usr/share"
    assert option in output("zcat", share / f"man/man1/{program}-{command}.1.gz")
    for path in [
        "bash-completion/completions/{}",
        "zsh/vendor-completions/_{}",
        "fish/vendor_completions.d/{}.fish",
    ]:
        assert option in (share / path.format(program)).read_text()

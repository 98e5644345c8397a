"""Keeps docs/reference/commands.md true."""

import argparse
import importlib.metadata
import re
import shlex
from unittest import mock

import pytest
from torch.distributed import run as torchrun

import torch_npu.cli
import torch_npu_watchdog.cli
from docs.tables import default, rows, sections
from torch_npu_launcher import run as launcher

SECTIONS = sections("docs/reference/commands.md")


def subcommands(cli):
    """The parsers of those that `--help` lists."""
    with mock.patch.object(cli, "run_command") as run_command:
        cli.main([])
    parser, adders, _ = run_command.call_args.args
    commands = parser.add_subparsers()
    for add in adders:
        add(commands)
    return {each.dest: commands.choices[each.dest] for each in commands._choices_actions}


def options(parser):
    return {
        name: action
        for action in parser._actions
        for name in action.option_strings or [action.metavar or action.dest]
        if not isinstance(action, argparse._HelpAction)
    }


PARSERS = {f"torch-npu {name}": each for name, each in subcommands(torch_npu.cli).items()}
PARSERS["torch_npu_run"] = launcher._parser()
OF_TORCHRUN = options(torchrun.get_args_parser())


def test_each_command_has_a_section():
    entry_points = importlib.metadata.distribution("torch-npu").entry_points
    programs = entry_points.select(group="console_scripts").names
    assert SECTIONS.keys() == {*programs, *PARSERS} - {"torch-npu"}
    named = re.findall(r"\[`(\w+)`\]", SECTIONS["torch-npu-watchdog"])
    assert named == list(subcommands(torch_npu_watchdog.cli))


@pytest.mark.parametrize("command", PARSERS)
def test_it_lists_exactly_the_options_with_their_defaults_and_choices(command):
    listed = {name.split()[0]: row for name, row in rows(SECTIONS[command], "Option").items()}
    actual = options(PARSERS[command])
    assert listed.keys() == actual.keys() - (OF_TORCHRUN if command == "torch_npu_run" else {})
    for name, row in listed.items():
        action = actual[name]
        assert all(f"`{choice}`" in str(row) for choice in action.choices or ()), name
        if value := default(row):
            assert action.default in (value, (action.type or str)(value)), name
        else:
            assert not action.default or isinstance(action.default, tuple), name


@pytest.mark.parametrize("command", PARSERS)
def test_the_example_is_accepted(command):
    arguments = re.search(f"```sh\n.*{command}([^)\n]*)", SECTIONS[command])[1]
    PARSERS[command].parse_args(shlex.split(arguments))


def test_torchrun_has_the_options_that_are_said_to_differ():
    listed = rows(SECTIONS["torch_npu_run"], "Option of torchrun")
    assert listed and listed.keys() <= OF_TORCHRUN.keys()

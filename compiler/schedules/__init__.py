"""Pipeline schedules as data: building, checking and simulating them. Nothing here touches torch."""

from stagecut.compiler.schedules.actions import Action, Exchange, Kind, Link, Schedule, Transfer
from stagecut.compiler.schedules.catalog import (
    SCHEDULES,
    SPLIT_BACKWARD,
    build_schedule,
    chunks_for,
    forward_only,
    piece_stages_for,
    schedules_for,
)
from stagecut.compiler.schedules.checks import check_schedule, parse_schedule
from stagecut.compiler.schedules.costs import Costs, PieceCost
from stagecut.compiler.schedules.deadlock import check_deadlock
from stagecut.compiler.schedules.simulator import Simulation, simulate
from stagecut.compiler.schedules.timeline import Span, chain_links, serial_order
from stagecut.compiler.schedules.transfers import with_transfers

__all__ = [
    "SCHEDULES",
    "SPLIT_BACKWARD",
    "Action",
    "Costs",
    "Exchange",
    "Kind",
    "Link",
    "PieceCost",
    "Schedule",
    "Simulation",
    "Span",
    "Transfer",
    "build_schedule",
    "chain_links",
    "check_deadlock",
    "check_schedule",
    "chunks_for",
    "forward_only",
    "parse_schedule",
    "piece_stages_for",
    "schedules_for",
    "serial_order",
    "simulate",
    "with_transfers",
]

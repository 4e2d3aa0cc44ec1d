"""What XRCM_RAIL means to libxrcm, and xrcm_list_rails."""

import errno
import json
import os

import pytest
from harness import Rank

LIST_RAILS = """
import ctypes, json, sys
class Rail(ctypes.Structure):
    _fields_ = [("size", ctypes.c_size_t), ("name", ctypes.c_char * 256),
                ("device", ctypes.c_char * 64), ("port", ctypes.c_uint32), ("error", ctypes.c_int)]
library = ctypes.CDLL(sys.argv[1])
library.xrcm_last_error.restype = ctypes.c_char_p
rails, count = (Rail * 2)(Rail(ctypes.sizeof(Rail))), ctypes.c_size_t()
code = library.xrcm_list_rails(None, rails, ctypes.c_size_t(2), ctypes.byref(count))
print(json.dumps([code, library.xrcm_last_error().decode()] if code else [count.value, [
    [rail.name.decode(), rail.device.decode(), rail.error] for rail in rails[:count.value]]]))
"""


@pytest.fixture
def node(start_cluster):
    return start_cluster(1, rails=3)


def test_the_list_follows_the_setting_and_says_which_rails_are_down(node):
    def listed(setting):
        return json.loads(node.run("n0", "/usr/bin/python3", "-c", LIST_RAILS,
                                   node.tree / "lib/libxrcm.so.0",
                                   env={"XRCM_RAIL": setting}).stdout)

    node.fault("port-down", "n0", rail=1)
    first, down = ["rail0", "softhca0", 0], ["rail1", "", errno.ENETDOWN]
    assert listed("") == listed("all") == [3, [first, down]]
    assert listed("rail1,rail0") == [2, [down, first]]
    assert listed("rail0") == [1, [first]]
    for setting, code, words in [("rail0,x", errno.ENODEV, 'no rail "x"'),
                                 ("rail0,", errno.EINVAL, "an empty name"),
                                 ("rail0,rail0", errno.EINVAL, 'repeats "rail0"')]:
        refusal, message = listed(setting)
        assert refusal == code and words in message


def test_a_program_for_one_rail_takes_the_first_that_the_variable_names(node):
    for setting, rail in [("all", "rail0"), ("rail2,rail1", "rail2"), ("rail1", "rail1")]:
        rank = Rank(node, "n0", env={"XRCM_RAIL": setting})
        create = os.O_CREAT | os.O_EXCL
        assert rank.refusal("open", name="job", rail=rail, oflag=create).errno == errno.EEXIST
    assert rank.refusal("open", name="other", rail="all").errno == errno.ENODEV

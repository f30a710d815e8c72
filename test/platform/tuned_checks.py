"""The judgement of the tuned kernel, on assembly made up to be right and to be wrong."""

import unittest

from device_code import tuned
from device_code.kernel import Kernel
from device_code.step_loop import step_loop

WAIT = "s_waitcnt vmcnt(0)"


def assembly(body, outside="s_nop 0"):
    lines = "".join(f"\t{line}\n" for line in body)
    return (
        f"\n.LBB0_1: ; =>This Loop Header: Depth=1\n\t{outside}\n"
        f".LBB0_10: ;   Parent Loop BB0_1 Depth=1\n ; =>  This Loop Header: Depth=3\n{lines}"
        "; %bb.11: ;   in Loop: Header=BB0_10 Depth=3\n"
        "\tbuffer_store_dwordx4 v0\n\ts_cbranch_scc0 .LBB0_10\n"
    )


def loads(width, count):
    return [f"buffer_load_{width} v0"] * count


def faults(*arguments):
    kernel = Kernel("", 1, 0, 0, 0, 1, 1, 1, {}, "TunedRows<Sgd>", assembly(*arguments))
    return "\n".join(tuned.own_faults(kernel))


def counted(body):
    return step_loop(assembly(body))


class TunedChecks(unittest.TestCase):
    sound = (*loads("dwordx4", 4), WAIT)

    def test_a_sound_kernel_passes(self):
        self.assertEqual(faults(self.sound), "")
        self.assertEqual(faults(self.sound, "v_writelane_b32 v0"), "")

    def test_each_fault_is_found(self):
        self.assertIn("spills 2 scalar", faults([*self.sound, *["v_writelane_b32 v0"] * 2]))
        self.assertIn("ds_swizzle_b32", faults([*self.sound, "ds_swizzle_b32 v0"]))
        self.assertIn("asked for 4 rows", faults([*loads("dword", 16), WAIT]))
        self.assertIn("asked for 4 rows", faults([*loads("dwordx4", 3), *self.sound[::-1]]))

    def test_every_path_to_the_first_wait_counts(self):
        join = "s_nop 0\n.LBB0_30: ;   in Loop: Header=BB0_10 Depth=3"
        found = counted(
            [
                *loads("dwordx4", 2),
                "s_cbranch_execz .LBB0_30",
                *loads("dwordx4", 3),
                join,
                *self.sound,
            ]
        )
        self.assertEqual(found.loads_in_flight(), (6, 9))
        self.assertEqual(found.instructions, 14)

    def test_a_worse_loop_is_found(self):
        shared = counted(self.sound)
        self.assertEqual(tuned.worse(shared, shared), [])
        self.assertEqual(
            tuned.worse(counted([*loads("dwordx4", 3), WAIT, "v_nop", "s_nop 0"]), shared),
            ["has 1 vector instructions against 0", "has 3 loads in flight against 4"],
        )


if __name__ == "__main__":
    unittest.main()

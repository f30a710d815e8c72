"""The judgement of the tuned kernel, on assembly made up to be right and to be wrong."""

import unittest

from device_code import tuned
from device_code.kernel import Kernel
from device_code.task_loops import task_loops

WAIT = "s_waitcnt vmcnt(0)"


def loop(number, width, body):
    lines = "".join(f"\t{line}\n" for line in body)
    return (
        f".LBB0_{number}: ;   Parent Loop BB0_1 Depth=1\n ; =>  This Loop Header: Depth=2\n{lines}"
        f"; %bb.{number + 1}: ;   in Loop: Header=BB0_{number} Depth=2\n"
        f"\tbuffer_store_{width} v0\n\ts_cbranch_scc0 .LBB0_{number}\n"
    )


def assembly(*loops):
    return "\n.LBB0_1: ; =>This Loop Header: Depth=1\n\ts_nop 0\n" + "".join(loops)


def loads(width, count):
    return [f"buffer_load_{width} v0"] * count


def faults(wide_body, spills=0):
    code = assembly(
        loop(10, "dwordx4", wide_body), loop(20, "dwordx2", [*loads("dwordx2", 8), WAIT])
    )
    kernel = Kernel("", 1, spills, 0, 0, 1, 1, 1, {}, "TunedRows<Sgd, float>", code)
    return "\n".join(tuned.own_faults(kernel))


def counted(body):
    (found,) = task_loops(assembly(loop(10, "dword", body)))
    return found


class TunedChecks(unittest.TestCase):
    sound = (*loads("dwordx4", 4), WAIT)

    def test_a_sound_kernel_passes(self):
        self.assertEqual(faults(self.sound), "")

    def test_each_fault_is_found(self):
        self.assertIn("spills 2 scalar", faults(self.sound, spills=2))
        self.assertIn("ds_swizzle_b32", faults([*self.sound, "ds_swizzle_b32 v0"]))
        self.assertIn("16 bytes a lane", faults([*loads("dword", 16), WAIT]))
        self.assertIn("asked for 4 rows", faults([*loads("dwordx4", 3), *self.sound[::-1]]))

    def test_every_path_to_the_first_wait_counts(self):
        join = "s_nop 0\n.LBB0_30: ;   in Loop: Header=BB0_10 Depth=2"
        found = counted(
            [*loads("dword", 2), "s_cbranch_execz .LBB0_30", *loads("dword", 3), join, *self.sound]
        )
        self.assertEqual(found.loads_in_flight(), (6, 9))
        self.assertEqual(found.instructions, 14)

    def test_a_worse_loop_is_found(self):
        shared = counted(self.sound)
        self.assertEqual(tuned.worse(shared, shared), [])
        self.assertEqual(
            tuned.worse(counted([*loads("dword", 3), WAIT, "s_nop 0", "s_nop 0"]), shared),
            ["has 8 instructions against 7", "has 3 loads in flight against 4"],
        )


if __name__ == "__main__":
    unittest.main()

"""gpurun reads CUDA_VISIBLE_DEVICES as CUDA does."""

import random
from concurrent.futures import ThreadPoolExecutor

from case import GPU, Case, report
from rig import CUDA_JOB


def generated_masks(count):
    uuid, digits = GPU.uuid, GPU.uuid[4:]
    indices = ["0", "0", "00", "1", "2", "7", "-1", "-0", "+0", "0x0", "0x1", "0.5", "1e0", "010", "O"]
    indices += [str(n) for n in (2**31, 2**32, -(2**32), 2**32 + 1, 2**63, 2**64, 10**30)]
    uuids = [uuid, uuid, "GPU-" + digits.upper(), uuid.lower(), digits, "MIG-" + digits, "GPU-", "GPU", "GPU--"]
    uuids += ["GPU-" + digits.replace("-", ""), "GPU--" + digits, uuid[:7] + "-" + uuid[7:], "GPU-ffffffff", "GPU-g"]
    uuids += [uuid[:length] for length in (5, 6, 7, 8, 12, 13, 14, 20, 39)]
    words = ["", "all", "none", "void", "NoDevFiles", "[0]", '"0"', "cuda:0"]
    before, after = ["", " ", "\t", "+", "-"], [" ", "\r", "x", "0", "-", ";1", " 1", "/0/0"]
    masks = dict.fromkeys([*indices, *uuids, *words])
    masks |= dict.fromkeys(entry + tail for entry in ("0", uuid, uuid[:8], uuid[:9], uuid[:12]) for tail in after)
    masks |= dict.fromkeys(head + entry for entry in ("0", uuid) for head in before)
    # What a blank means depends on the digits around it, so it is tried at each place.
    plain = digits.replace("-", "")
    masks |= dict.fromkeys(f"GPU-{plain[:place]} {plain[place]}" for place in range(32))
    masks |= dict.fromkeys(f"GPU-{plain[:place]}\t{plain[place + 1 :]}" for place in range(32))
    masks |= dict.fromkeys(
        f"GPU-{plain[:31]}{gap}{plain[31]}" for gap in ("  ", "\t", "\r", " -", "- ", "+", " +", "0x")
    )
    chance = random.Random(5)

    def entry():
        text = chance.choice(chance.choice([indices, uuids, ["0", uuid], ["0", uuid], words]))
        return chance.choice(before + [""] * 20) + text + chance.choice(after + [""] * 24)

    while len(masks) < count:
        masks[",".join(entry() for _ in range(chance.randint(1, 3)))] = None
    return list(masks)


class Masks(Case):
    def disagreement(self, mask):
        seen = self.output(*CUDA_JOB, "devices", CUDA_VISIBLE_DEVICES=mask).split()[1:]
        job = self.start("gpurun", "-q", "-n", "all", "-m", "1M", "printenv", "GPURUN_UUIDS", CUDA_VISIBLE_DEVICES=mask)
        if job.finish():
            self.assertIn("leaves no GPU visible", job.output)
        granted = [] if job.process.returncode else job.output.strip().split(",")
        agrees = seen == sorted(uuid[4:].replace("-", "") for uuid in granted)
        return bool(seen), None if agrees else f"{mask!r}: CUDA sees {len(seen)}, gpurun {len(granted)}"

    def test_the_parser_agrees_with_cuda(self):
        # Keeps CUDA warm, so that each start takes milliseconds.
        self.start(*CUDA_JOB, "devices", "wait").expect("sees")
        with ThreadPoolExecutor(8) as pool:
            shows, disagreements = zip(*pool.map(self.disagreement, generated_masks(500)), strict=True)
        report(f"{len(shows)} masks, of which {sum(shows)} show a GPU")
        self.assertFalse(any(disagreements), "\n" + "\n".join(filter(None, disagreements)))

//! Launchers that start a process for each GPU, and how many they are told to start.

use crate::commands::launch::words::{Invocation, Options, Syntax, is_among};
use crate::text::plural;

struct LauncherCommand {
    programs: &'static str,
    subcommand: Option<&'static str>,
    syntax: Syntax,
    /// The processes on this machine, where the options give a number.
    count: fn(&Options<'_>) -> Option<usize>,
    name: &'static str,
    /// What follows `gpurun -n N` in the right command.
    advice: &'static str,
}

const ACCELERATE: LauncherCommand = LauncherCommand {
    programs: "accelerate",
    subcommand: Some("launch"),
    syntax: Syntax::MostlyValued {
        letters: "",
        flags: "cpu tpu ipex multi-gpu module no-python debug quiet same-network enable-cpu-affinity downcast-bf16 \
                use-deepspeed use-fsdp use-megatron-lm use-xpu dynamo-use-fullgraph dynamo-use-dynamic",
    },
    count: |options| {
        let on_all_machines = number(options, "num-processes").filter(|_| !options.has("cpu"))?;
        on_all_machines.checked_div(number(options, "num-machines").unwrap_or(1))
    },
    name: "accelerate",
    advice: "accelerate launch …",
};

pub const DEEPSPEED: Syntax = Syntax::MostlyValued {
    letters: "Hie",
    flags: "module no-python no-local-rank no-ssh no-ssh-check force-multi save-pid elastic-training \
            bind-cores-to-rank",
};

const LAUNCHERS: [LauncherCommand; 5] = [
    LauncherCommand {
        programs: "torchrun torch.distributed.run torch.distributed.launch",
        subcommand: None,
        syntax: Syntax::MostlyValued {
            letters: "rt",
            flags: "standalone module no-python run-path use-env virtual-local-rank",
        },
        count: |options| {
            // Python's argparse takes any beginning of a name that no other name shares.
            let is_ours = |name: &str| name.starts_with("np") && "nproc-per-node".starts_with(name);
            options.given.iter().rfind(|(name, _)| is_ours(name))?.1.parse().ok()
        },
        name: "torchrun",
        advice: "torchrun …",
    },
    ACCELERATE,
    LauncherCommand { programs: "accelerate-launch accelerate.commands.launch", subcommand: None, ..ACCELERATE },
    LauncherCommand {
        programs: "deepspeed",
        subcommand: None,
        syntax: DEEPSPEED,
        count: |options| number(options, "num-gpus num-accelerators"),
        name: "deepspeed",
        advice: "deepspeed SCRIPT …",
    },
    LauncherCommand {
        programs: "mpirun mpiexec mpirun.openmpi mpiexec.openmpi mpirun.mpich mpiexec.mpich mpiexec.hydra",
        subcommand: None,
        syntax: Syntax::Mpi {
            names: "n np c x H host hosts f hostfile machinefile N npernode ppn bind-to map-by rank-by cpu-set \
                    wd wdir path prefix timeout output output-filename genvlist envlist launcher iface",
            pairs: "mca gmca prtemca pmixmca env genv",
        },
        count: |options| {
            // The count is that of all machines together.
            let is_elsewhere = |host: &str| !is_among(host.split(':').next().unwrap_or(host), "localhost 127.0.0.1");
            let is_spread = options.has("f hostfile machinefile")
                || options.values("H host hosts").flat_map(|hosts| hosts.split(',')).any(is_elsewhere);
            let total = number(options, "n np c").filter(|_| !is_spread)?;
            Some(total.min(number(options, "N npernode ppn").unwrap_or(total)))
        },
        name: "mpirun",
        advice: "mpirun …",
    },
];

fn number(options: &Options<'_>, names: &str) -> Option<usize> {
    options.values(names).last()?.parse().ok()
}

fn parse(invocation: Invocation<'_>) -> Option<(&'static LauncherCommand, Options<'_>)> {
    let launcher = LAUNCHERS.iter().find(|launcher| is_among(invocation.program, launcher.programs))?;
    Some((launcher, launcher.syntax.parse(invocation.after(launcher.subcommand)?)))
}

/// If this is a launcher: its own options, and what follows them.
pub fn launched_by(invocation: Invocation<'_>) -> Option<Options<'_>> {
    parse(invocation).map(|(_, options)| options)
}

#[derive(Clone, Copy)]
pub struct Ranks {
    launcher: &'static LauncherCommand,
    count: usize,
}

impl Ranks {
    pub fn of(invocation: Invocation<'_>) -> Option<Self> {
        let (launcher, options) = parse(invocation)?;
        Some(Self { launcher, count: (launcher.count)(&options)? })
    }

    pub fn warning(self, gpus: usize) -> Option<String> {
        let Self { launcher: LauncherCommand { name, advice, .. }, count } = self;
        (count > gpus).then(|| {
            let gpus = plural(gpus, "GPU");
            format!("{name} starts {count} processes, but the job gets {gpus}; write `gpurun -n {count} {advice}`")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count(command: &str) -> Option<usize> {
        let words: Vec<&str> = command.split(' ').collect();
        Ranks::of(Invocation::behind_wrappers(&words)).map(|ranks| ranks.count)
    }

    #[test]
    fn the_count_is_read_in_every_spelling() {
        for command in [
            "torchrun --nproc-per-node 4 train.py",
            "torchrun --standalone --nnodes 2 -r 3 --nproc_per_node=4 train.py --nproc-per-node 8",
            "torchrun --nproc-per-node 2 --nproc 4 -m train",
            "python3 -u -m torch.distributed.run --nproc_per_node 4 train.py",
            "uv run python -m torch.distributed.launch --use_env --nproc_per_node 4 train.py",
            "accelerate launch --multi_gpu --mixed_precision bf16 --num_processes 4 train.py",
            "accelerate-launch --num-processes=8 --num_machines 2 train.py",
            "deepspeed --master_port 29501 --num_gpus=4 train.py",
            "mpirun --allow-run-as-root --mca btl self -x A=1 -np 4 ./solve -n 9",
            "mpiexec -H localhost:4 -n 4 python train.py",
            "mpirun -np 8 -npernode 4 ./solve",
        ] {
            assert_eq!(count(command), Some(4), "{command}");
        }
    }

    #[test]
    fn only_a_number_among_the_launchers_own_options_counts() {
        for command in [
            "torchrun --nproc-per-node gpu train.py",
            "torchrun --nproc-per-node=auto train.py",
            "torchrun --nproc-per-node",
            "torchrun --standalone train --nproc-per-node 4",
            "torchrun --a-new-flag train.py --nproc-per-node 4",
            "torchrun -m train --nproc-per-node 4",
            "python train.py -m torch.distributed.run --nproc-per-node 4",
            "accelerate launch --multi_gpu train.py --num_processes 4",
            "accelerate launch --cpu --num_processes 4 train.py",
            "accelerate launch --num_processes 4 --num_machines 0 train.py",
            "accelerate config --num_processes 4",
            "deepspeed train.py --num_gpus 4",
            "deepspeed --num_gpus -1 train.py",
            "mpirun --oversubscribe ./solve -n 4",
            "mpirun -np 4 -H one:2,two:2 ./solve",
            "mpiexec -f hosts -n 4 ./solve",
        ] {
            assert_eq!(count(command), None, "{command}");
        }
    }
}

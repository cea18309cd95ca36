//! A job of any batch scheduler stays on the GPUs that it was given.

use crate::support::Host;

fn node() -> Host {
    Host::with_gpus(["24G"; 4]).instant()
}

/// The variables of a SLURM job that has GPUs `list` on a node with this `gres.conf`.
fn slurm_job(host: &Host, gres_conf: &str, list: &str) -> String {
    std::fs::write(host.path("gres.conf"), gres_conf).unwrap();
    let conf = host.path("slurm.conf");
    format!("SLURM_CONF={} SLURMD_NODENAME=n2 SLURM_JOB_ID=7 SLURM_JOB_GPUS={list}", conf.display())
}

#[test]
fn slurms_numbers_skip_a_card_that_gres_conf_leaves_out() {
    let host = node();
    let job = slurm_job(&host, "NodeName=n[1-4] Name=gpu File=/dev/nvidia[1-3]", "0,1");
    assert_eq!(host.chosen_under(&job, "-n all"), Some(vec![1, 2]));
    assert_eq!(host.chosen_under(&format!("{job} CUDA_VISIBLE_DEVICES=0,1"), "-n all"), Some(vec![1, 2]));
    assert_eq!(host.chosen_under(&format!("{job} CUDA_VISIBLE_DEVICES=1"), "-n all"), Some(vec![2]));
    assert_eq!(host.chosen_under(&format!("{job} GPUSIM_CARDS=1,2 CUDA_VISIBLE_DEVICES=1"), ""), Some(vec![2]));
    host.run(&format!("{job} CUDA_VISIBLE_DEVICES=2 gpurun true")).fails(125, "job's allocation (GPU 1,2)");
    host.run(&format!("{job} CUDA_VISIBLE_DEVICES=0,1 gpurun gpurun gpusim job devices")).prints("sees 1.");
}

#[test]
fn slurms_numbers_follow_the_device_files_unless_all_cards_are_listed_and_alike() {
    let host = node();
    for (gpu, minor) in [2, 3, 0, 1].into_iter().enumerate() {
        host.sim(&format!("set {gpu} minor={minor}"));
    }
    let first = |gres_conf| host.chosen_under(&slurm_job(&host, gres_conf, "0"), "");
    assert_eq!(first("Name=gpu File=/dev/nvidia[0-3]"), Some(vec![0]));
    assert_eq!(first("Name=gpu File=/dev/nvidia[1,3]"), Some(vec![3]));
    assert_eq!(first("AutoDetect=nvml\nName=gpu File=/dev/nvidia[1,3]"), Some(vec![1]));
    host.sim("set 3 name=Other");
    assert_eq!(first("Name=gpu File=/dev/nvidia[0-3]"), Some(vec![2]));
    assert_eq!(first("AutoDetect=nvml"), Some(vec![0]));
}

#[test]
fn a_mask_of_uuids_is_surer_than_slurms_numbers_unless_it_names_more_gpus() {
    let host = node();
    let job = slurm_job(&host, "", "0");
    let under = |mask: String| host.chosen_under(&format!("{job} CUDA_VISIBLE_DEVICES={mask}"), "-n all");
    assert_eq!(under(host.uuid(2)), Some(vec![2]));
    assert_eq!(under(format!("{},{}", host.uuid(0), host.uuid(2))), Some(vec![0]));
}

#[test]
fn a_torque_job_gets_its_own_nodes_lines_of_the_gpu_file() {
    let host = node();
    let job = "PBS_JOBID=7.head PBS_GPUFILE=gpus";
    host.run("printf '%s\\n' other-gpu0 $(uname -n).cluster-gpu2 $(uname -n)-gpu3 other-gpu1 >gpus").succeeds();
    assert_eq!(host.chosen_under(job, "-n all"), Some(vec![2, 3]));
    assert_eq!(host.chosen_under(&format!("{job} CUDA_VISIBLE_DEVICES=3"), "-n all"), Some(vec![3]));
    assert_eq!(host.chosen_under(&format!("{job} GPUSIM_CARDS=2,3"), "-n all"), Some(vec![2, 3]));
    host.run(&format!("{job} CUDA_VISIBLE_DEVICES=0 gpurun true")).fails(125, "outside this Torque job's allocation");
    host.run("echo an-alias-gpu1-gpu2 >gpus").succeeds();
    assert_eq!(host.chosen_under(job, "-n all"), Some(vec![2]));
    assert_eq!(host.chosen_under("PBS_JOBID=7.head PBS_GPUFILE=missing", ""), Some(vec![0]));
}

#[test]
fn a_pbs_pro_job_gets_the_gpus_of_its_mask_or_none() {
    let host = node();
    let job = "PBS_JOBID=7.head CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES";
    assert_eq!(host.chosen_under(&format!("{job}={}", host.uuid(2)), "-n all"), Some(vec![2]));
    host.run(&format!("{job}= gpurun true")).fails(125, "leaves no GPU visible");
}

#[test]
fn the_list_of_lsf_grid_engine_or_htcondor_stands_in_for_a_missing_mask() {
    let host = node();
    for job in [
        "LSB_JOBID=7 CUDA_VISIBLE_DEVICES_ORIG=1,3",
        "JOB_ID=7 SGE_HGR_gpu='1 3'",
        "JOB_ID=7 SGE_HGR_gpu_card='gpu1 gpu3'",
        "_CONDOR_SLOT=slot1_1 _CONDOR_AssignedGPUs='CUDA1, CUDA3'",
        "_CONDOR_SLOT=slot1_1 _CONDOR_AssignedGPUs='GPU-c4011111, GPU-c4031111'",
    ] {
        assert_eq!(host.chosen_under(job, "-n all"), Some(vec![1, 3]), "{job}");
        assert_eq!(host.chosen_under(&format!("{job} GPUSIM_CARDS=1,3"), "-n all"), Some(vec![1, 3]), "{job}");
        assert_eq!(host.chosen_under(&format!("{job} CUDA_VISIBLE_DEVICES=2"), "-n all"), Some(vec![2]), "{job}");
    }
    host.run("JOB_ID=7 SGE_HGR_gpu=1 gpurun -n 2 true").fails(125, "outside this Grid Engine job's allocation (GPU 1)");
}

#[test]
fn a_list_that_is_from_no_job_or_names_no_gpu_here_is_no_limit() {
    let host = node();
    for variables in ["SGE_HGR_gpu=1", "JOB_ID=7 SGE_HGR_gpu=left", "JOB_ID=7 SGE_HGR_gpu=4"] {
        assert_eq!(host.chosen_under(variables, "-n all"), Some(vec![0, 1, 2, 3]), "{variables}");
    }
}

#[test]
fn slurm_jobs_on_shards_that_name_no_size_get_their_share_of_the_card() {
    let host = node();
    host.script("scontrol", "#!/bin/sh\necho NodeName=n2 'Gres=gpu:a10:4(S:0-1),shard:a10:16(S:0-1)'");
    let job = |shards| format!("PATH=$PWD:$PATH {} SLURM_SHARDS_ON_NODE={shards}", slurm_job(&host, "", "1"));
    let promise = |shards, options| format!("{} gpurun --no-wait {options} printenv GPURUN_MEMORY_MIB", job(shards));
    host.run(&promise(4, "")).prints("24096\n");
    host.run(&promise(1, "-x")).prints("24096\n");
    let _neighbour = host.start(&format!("{} gpurun gpusim job use=17G say=running wait", job(3))).until_running();
    host.run(&promise(1, "")).prints("6016\n");
    host.run(&promise(1, "-m 2G")).prints("2048\n");
}

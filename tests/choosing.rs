//! A request gets the GPUs that the options describe, best first.

use crate::support::Host;

#[test]
fn with_no_options_a_job_gets_an_idle_gpu_to_itself() {
    let host = Host::with_gpus(["24G", "24G"]);
    let _stranger = host.stranger(0, "context");
    let job = host.launch("").until_running();
    assert_eq!(job.devices(), [1]);
    assert_eq!(host.chosen(""), None);
    assert_eq!(host.chosen("-m 1G"), Some(vec![0]));
    assert_eq!(host.chosen("-m 1G --only 1"), None);
}

#[test]
fn idle_comes_first_then_memory_then_load_then_index() {
    let host = Host::with_gpus(["24G", "24G", "24G", "24G", "8G"]).instant();
    let _strangers = [
        host.stranger(0, "use=8G"),
        host.stranger(1, "use=4G"),
        host.stranger(2, "use=4G"),
        host.stranger(3, "use=4G"),
    ];
    host.sim("set 1 load=70");
    assert_eq!(host.chosen("-m 2G"), Some(vec![4]));
    assert_eq!(host.chosen("-m 10G"), Some(vec![2]));
    assert_eq!(host.chosen("-m 10G --exclude 2-3"), Some(vec![1]));
}

#[test]
fn pack_fills_the_fullest_gpu_that_fits() {
    let host = Host::with_gpus(["24G", "24G", "24G"]).instant();
    let _strangers = [host.stranger(1, "use=4G"), host.stranger(2, "use=12G")];
    assert_eq!(host.chosen("--pack -m 10G"), Some(vec![2]));
    assert_eq!(host.chosen("--pack -m 15G"), Some(vec![1]));
    assert_eq!(host.chosen("--pack -m 22G"), Some(vec![0]));
}

#[test]
fn min_free_is_exact_to_the_mib() {
    let host = Host::with_gpus(["24G"]).instant();
    let _stranger = host.stranger(0, "use=4096");
    assert_eq!(host.chosen("-m 20000"), Some(vec![0]));
    assert_eq!(host.chosen("-m 20001"), None);
}

#[test]
fn exclusive_needs_an_idle_gpu_and_keeps_it_unshared() {
    let host = Host::with_gpus(["24G"]).instant();
    let sharer = host.launch("-m 1G").until_running();
    assert_eq!(host.chosen("-x -m 1G"), None);
    sharer.finish();
    let _owner = host.launch("-x -m 1G").until_running();
    assert_eq!(host.chosen("-m 1G"), None);
}

#[test]
fn several_gpus_are_granted_all_or_nothing() {
    let host = Host::with_gpus(["24G", "24G", "24G", "24G"]).instant();
    assert_eq!(host.chosen("-n all"), Some(vec![0, 1, 2, 3]));
    assert_eq!(host.chosen("-n 2..3"), Some(vec![0, 1, 2]));
    let stranger = host.stranger(1, "context");
    assert_eq!(host.chosen("-n 2..4"), Some(vec![0, 2, 3]));
    let all = host.launch("-n all").until_queued();
    assert_eq!(host.available()[0], 24096);
    stranger.finish();
    assert_eq!(all.until_running().devices(), [0, 1, 2, 3]);
}

#[test]
fn several_gpus_are_of_one_model_where_possible() {
    let host = Host::with_gpus(["80G:H100", "24G:A10", "48G:A40", "24G:A10"]).instant();
    host.sim("set 0 nvlink=1");
    host.sim("set 2 nvlink=1");
    assert_eq!(host.chosen("-n 2"), Some(vec![1, 3]));
    assert_eq!(host.chosen("-n 2 --exclude 3"), Some(vec![0, 2]));
}

#[test]
fn several_gpus_are_the_best_connected_set() {
    let host = Host::with_gpus(["24G"; 6]).instant();
    for (gpu, switch) in [0, 1, 0, 1, 2, 3].iter().enumerate() {
        host.sim(&format!("set {gpu} pcie={switch}"));
    }
    assert_eq!(host.chosen("-n 2"), Some(vec![0, 2]));
    host.sim("set 3 nvlink=1");
    host.sim("set 5 nvlink=1");
    assert_eq!(host.chosen("-n 2"), Some(vec![3, 5]));
    assert_eq!(host.chosen("-n 3"), Some(vec![1, 3, 5]));
}

#[test]
fn only_exclude_and_model_narrow_the_choice() {
    let host = Host::with_gpus(["24G:NVIDIA A10", "24G:NVIDIA A10", "24G:NVIDIA L4", "24G:NVIDIA L4"]).instant();
    assert_eq!(host.chosen("-n all --only 1-2"), Some(vec![1, 2]));
    assert_eq!(host.chosen("-n all --only 0 --only GPU-C403"), Some(vec![0, 3]));
    assert_eq!(host.chosen("-n all --exclude c400,2"), Some(vec![1, 3]));
    assert_eq!(host.chosen("-n all --model l4"), Some(vec![2, 3]));
    host.run("gpurun --exclude 7 true").succeeds().says("warning: --exclude 7 names no GPU here");
}

#[test]
fn a_model_is_found_however_it_is_written_and_a_whole_word_wins() {
    let names = ["NVIDIA A100-SXM4-80GB", "NVIDIA A10", "Tesla T4", "NVIDIA GeForce RTX 3090", "NVIDIA H100 PCIe"];
    let cards = names.map(|name| format!("24G:{name}"));
    let host = Host::with_gpus(cards.each_ref().map(String::as_str)).instant();
    for (model, gpus) in [
        ("A10", vec![1]),
        ("a1", vec![0, 1]),
        ("100", vec![0, 4]),
        ("tesla_t4", vec![2]),
        ("rtx3090", vec![3]),
        ("RTX-30", vec![3]),
        ("'a100 sxm4'", vec![0]),
        ("A100,H100", vec![0, 4]),
        ("'b200, a10,'", vec![1]),
    ] {
        assert_eq!(host.chosen(&format!("-n all --model {model}")), Some(gpus), "{model}");
    }
    for model in ["ah100", "_", "b200,l4"] {
        host.run(&format!("gpurun --model {model} true")).fails(125, "not --model");
    }
    host.run("gpurun --only 0 --model a10 true").fails(125, "GPU 0 is not --model");
}

#[test]
fn max_util_waits_for_the_load_to_fall() {
    let host = Host::with_gpus(["24G"]).instant();
    host.sim("set 0 load=51");
    let job = host.launch("-m 1G --max-load 50%").until_says("is at 51% load, above 50%");
    host.sim("set 0 load=50");
    job.until_running();
}

#[test]
fn max_util_does_not_trust_a_gpu_whose_job_has_yet_to_reach_cuda() {
    let host = Host::with_gpus(["24G"]).instant();
    let first = host.start("gpurun -m 2G gpusim job say=running wait context wait").until_running();
    let second = host.launch("-m 2G --max-util 50").until_says("reaches CUDA");
    let _first = first.proceed();
    second.until_running();
}

#[test]
fn stable_for_starts_over_after_a_break() {
    let host = Host::with_gpus(["24G"]).instant();
    let job = host.launch("--stable-for 3s").until_says("--stable-for");
    let stranger = host.stranger(0, "context");
    let job = job.until_says("is in use by");
    let freed = std::time::Instant::now();
    stranger.finish();
    job.until_running();
    assert!(freed.elapsed().as_secs() >= 3);
}

#[test]
fn the_environment_gives_defaults_and_a_flag_wins() {
    let host = Host::with_gpus(["24G", "24G", "24G"]).instant();
    assert_eq!(host.chosen_under("GPURUN_ONLY=1,2 GPURUN_EXCLUDE=1", ""), Some(vec![2]));
    assert_eq!(host.chosen_under("GPURUN_ONLY=nonsense GPURUN_EXCLUDE=", "--only 1"), Some(vec![1]));
    host.run("GPURUN_MIN_FREE=5G gpurun printenv GPURUN_MEMORY_MIB").prints("5120\n");
    host.run("GPURUN_MIN_FREE=5G gpurun -m 1G printenv GPURUN_MEMORY_MIB").prints("1024\n");
    host.run("GPURUN_IDS=uuid gpurun printenv CUDA_VISIBLE_DEVICES").prints(&host.uuid(0));
    host.sim("set 0 load=90");
    host.run("GPURUN_MAX_UTIL=10 GPURUN_TIMEOUT=0 gpurun --only 0 true").fails(124, "90% load");
}

#[test]
fn the_job_is_told_what_it_was_given() {
    let host = Host::with_gpus(["24G", "24G", "24G"]);
    let outcome = host.run("gpurun -n 2 --exclude 1 -m 25% env").succeeds();
    assert_eq!(outcome.stderr, "gpurun: using GPUs 0,2 (Simulated GPU), 5.8 GiB each\n");
    outcome
        .prints("CUDA_VISIBLE_DEVICES=0,2\nCUDA_DEVICE_ORDER=PCI_BUS_ID\n")
        .prints(&format!("GPURUN_UUIDS={},{}\n", host.uuid(0), host.uuid(2)))
        .prints("GPURUN_COUNT=2\nGPURUN_MEMORY_MIB=6024\nGPURUN_MEMORY_FRACTION=0.2451\nGPURUN_CLAIM=");
}

#[test]
fn up_to_promises_what_is_available_within_its_bounds() {
    let host = Host::with_gpus(["24G"]).instant();
    host.run("gpurun -m 2G --up-to 8G printenv GPURUN_MEMORY_MIB").prints("8192\n");
    let _stranger = host.stranger(0, "use=20000");
    let _job = host.start("gpurun -m 2G --up-to 8G sh -c 'echo $GPURUN_MEMORY_MIB; read x'").until_prints("4096\n");
    assert_eq!(host.available(), [0]);
}

#[test]
fn among_equals_only_gives_the_order() {
    let host = Host::with_gpus(["24G"; 4]).instant();
    for (options, gpus) in [("2,0", vec![2]), ("3,0-2 -m 1G", vec![3]), ("c401,0", vec![1]), ("3,1,0 -n 2", vec![1, 3])]
    {
        assert_eq!(host.chosen(&format!("--only {options}")), Some(gpus), "{options}");
    }
    let _stranger = host.stranger(2, "context");
    assert_eq!(host.chosen("--only 2,0 -m 1G"), Some(vec![0]));
}

#[test]
fn shares_that_add_up_to_the_whole_card_all_fit() {
    for (jobs, driver, has_desktop) in
        [(1, "", false), (2, "", false), (2, "", true), (10, "", false), (4, "old-driver", false)]
    {
        let host = Host::with_gpus(["24G"]).instant();
        let _desktop = has_desktop.then(|| host.stranger(0, "graphics use=2G"));
        let launch = format!("LD_LIBRARY_PATH=$SIM/{driver}:$SIM gpurun --no-wait -m {}%", 100 / jobs);
        let job = "sh -c 'exec gpusim job use=$((GPURUN_MEMORY_MIB - 8)) say=running wait'";
        let _jobs: Vec<_> = (0..jobs).map(|_| host.start(&format!("{launch} {job}")).until_running()).collect();
        assert!(host.get("0 free") < 200, "{jobs} jobs");
        host.run(&format!("{launch} true")).fails(124, "available");
    }
}

#[test]
fn a_share_falls_short_only_by_a_little() {
    let host = Host::with_gpus(["24G"]).instant();
    let stranger = host.stranger(0, "use=12100");
    host.run("gpurun --no-wait -m 50% printenv GPURUN_MEMORY_MIB").prints("11996\n");
    stranger.finish();
    let _stranger = host.stranger(0, "use=12200");
    assert_eq!(host.chosen("-m 50%"), None);
    let _renderers = [(); 3].map(|()| host.stranger(0, "graphics use=3G"));
    assert_eq!(host.chosen("-m 15%"), None);
}

#[test]
fn without_a_size_a_display_card_is_passed_over_unless_it_is_needed() {
    let host = Host::with_gpus(["4G:T400", "80G", "80G"]).instant();
    for (options, gpus) in [("-n all", vec![0, 1, 2]), ("-n 3", vec![0, 1, 2]), ("-n 1..3", vec![1, 2])] {
        assert_eq!(host.chosen(options), Some(gpus), "{options}");
    }
    host.start("gpurun hold -n all").until_says("holding GPUs 0,1,2").kill();
    host.until_free(1, |free| free == 81440);
    let [first, _second] = [(); 2].map(|()| host.launch("").until_running());
    for options in ["-m 2G", "--only 0", "--model t400", "--exclude 1-2"] {
        assert_eq!(host.chosen(options), Some(vec![0]), "{options}");
    }
    assert_eq!(host.chosen_under("CUDA_VISIBLE_DEVICES=0 CUDA_DEVICE_ORDER=PCI_BUS_ID", ""), Some(vec![0]));
    let third = host.launch("").until_says("GPU 0 has only 4 GiB, and is not used without -m");
    let gpus = first.devices();
    first.finish();
    assert_eq!(third.until_running().devices(), gpus);
}

#[test]
fn a_smaller_card_that_is_made_for_computing_is_used() {
    for cards in [["80G", "16G"], ["24G", "8G"]] {
        let host = Host::with_gpus(cards).instant();
        let _first = host.launch("").until_running();
        assert_eq!(host.chosen(""), Some(vec![1]));
    }
}

#[test]
fn a_launch_that_waits_for_a_nearly_empty_card_is_told_what_would_start() {
    let host = Host::with_gpus(["24G"]).instant();
    let advice =
        |options: &str| host.run(&format!("gpurun --no-wait {options} true")).fails(124, "cannot start").stderr;
    let _forgotten = host.stranger(0, "use=642");
    assert!(advice("").contains("; with -m 22G or less it would start now"));
    assert_eq!(host.chosen("-m 22G"), Some(vec![0]));
    assert!(!advice("-x").contains("with -m"));
    let _sharer = host.launch("-m 4G").until_running();
    assert!(advice("").contains("with -m 18G"));
    let ahead = host.launch("-m 18G --stable-for 1h").until_queued();
    assert!(!advice("").contains("with -m"));
    ahead.kill();
    let _large = host.stranger(0, "use=8G");
    assert!(!advice("").contains("with -m"));
}

//! The device files that SLURM's numbers stand for, from its configuration.

use itertools::Itertools;

/// No node has more GPUs, and a range of more is a mistake.
const MOST_GPUS: usize = 256;

/// A node's GPUs as `gres.conf` lists them.
#[derive(Debug, PartialEq)]
pub struct Listed {
    /// The *N* of each `/dev/nvidiaN`.
    pub minors: Vec<u32>,
    /// SLURM asks the driver, and then numbers these in PCI order. Else it numbers them as they stand here.
    pub is_detected: bool,
}

/// `None` where the files are not named. `slurm_conf` is called only for a node with several types of GPU.
pub fn listed(gres_conf: &str, node: &str, slurm_conf: impl FnOnce() -> String) -> Option<Listed> {
    let lines = lines_for(gres_conf, node);
    let detections =
        lines.iter().filter_map(|line| Some((value(line, "NodeName").is_some(), value(line, "AutoDetect")?)));
    // A node's own setting comes before the cluster's.
    let is_detected = detections.max_by_key(|&(is_own, _)| is_own).is_some_and(|(_, how)| how != "off");
    let mut gpus = lines.iter().filter(|line| value(line, "Name") == Some("gpu")).collect_vec();
    if !is_detected && !gpus.iter().map(|line| value(line, "Type")).all_equal() {
        // The types come in the order of the node's `Gres=gpu:TYPE:COUNT,…`.
        let nodes = lines_for(&slurm_conf(), node);
        let types = nodes.iter().find_map(|line| value(line, "Gres"))?.split(',').map(|it| it.split(':').nth(1));
        gpus.sort_by_key(|line| types.clone().position(|kind| kind == value(line, "Type")));
    }
    let files: Vec<&str> = gpus.into_iter().map(|line| value(line, "File")).collect::<Option<_>>()?;
    let minors: Vec<Vec<u32>> = files.into_iter().flat_map(items).map(minors_of).collect::<Option<_>>()?;
    Some(Listed { minors: minors.concat(), is_detected }).filter(|listed| !listed.minors.is_empty())
}

/// In lower case and without comments.
fn lines_for(conf: &str, node: &str) -> Vec<String> {
    let (conf, node) = (conf.replace("\\\n", " ").replace('"', "").to_lowercase(), node.to_lowercase());
    let is_ours = |line: &&str| value(line, "NodeName").is_none_or(|hosts| items(hosts).any(|it| names(it, &node)));
    conf.lines().filter_map(|line| line.split('#').next()).filter(is_ours).map(str::to_owned).collect()
}

fn value<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    let mut settings = line.split_whitespace().filter_map(|setting| setting.split_once('='));
    settings.find(|(name, _)| name.eq_ignore_ascii_case(key)).map(|(_, value)| value)
}

/// Splits at the commas that are outside brackets.
fn items(list: &str) -> impl Iterator<Item = &str> {
    let mut is_inside = false;
    list.split(move |c| {
        is_inside = c == '[' || (is_inside && c != ']');
        c == ',' && !is_inside
    })
}

/// Each of `1-3,07` as its first and last number, and the digits that it is padded to.
fn ranges(list: &str) -> impl Iterator<Item = Option<(u32, u32, usize)>> {
    list.split(',').map(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some((first.parse().ok()?, last.parse().ok()?, first.len()))
    })
}

/// Whether a pattern like `rack[1-2]n[01-16]` stands for `host`, among others.
fn names(pattern: &str, host: &str) -> bool {
    let Some((prefix, rest)) = pattern.split_once('[') else { return pattern == host };
    let Some(((list, suffix), host)) = rest.split_once(']').zip(host.strip_prefix(prefix)) else { return false };
    let has = |digits: &str| {
        let is_in = |number: u32, (first, last, width)| {
            (first..=last).contains(&number) && format!("{number:0width$}") == digits
        };
        digits.parse().is_ok_and(|number| ranges(list).flatten().any(|range| is_in(number, range)))
    };
    let digits = host.bytes().take_while(u8::is_ascii_digit).count();
    (1..=digits).any(|length| has(&host[..length]) && names(suffix, &host[length..]))
}

fn minors_of(file: &str) -> Option<Vec<u32>> {
    let list = file.rsplit_once("/nvidia")?.1.trim_matches(['[', ']']);
    let ranges: Vec<_> = ranges(list).collect::<Option<_>>()?;
    Some(ranges.into_iter().flat_map(|(first, last, _)| first..=last).take(MOST_GPUS).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn minors(conf: &str, node: &str) -> Option<Vec<u32>> {
        let nodes = || "NodeName=other Gres=gpu:t4:1\nNodeName=n[1-2] Gres=gpu:A100:2,gpu:t4:1".to_owned();
        listed(conf, node, nodes).map(|listed| listed.minors)
    }

    #[test]
    fn a_node_has_the_files_of_its_own_lines_and_of_those_for_all() {
        let conf = "# Name=gpu File=/dev/nvidia9\n\
            NodeName=login,gpu[01-10,15] Name=gpu File=/dev/nvidia[1-2,5] # not 0\n\
            nodename=r[1-2]n[8-12] name=gpu \\\n file=\"/dev/nvidia3,/dev/nvidia0\"\n\
            Name=shard Count=8 File=/dev/nvidia7";
        for node in ["login", "gpu01", "GPU10", "gpu15"] {
            assert_eq!(minors(conf, node), Some(vec![1, 2, 5]), "{node}");
        }
        assert_eq!(minors(conf, "r2n11"), Some(vec![3, 0]));
        for node in ["gpu1", "gpu11", "gpu010", "r3n9", "r1n", "r1n09", "é"] {
            assert_eq!(minors(conf, node), None, "{node}");
        }
        assert_eq!(minors("Name=gpu File=/dev/nvidia1", "any"), Some(vec![1]));
    }

    #[test]
    fn types_come_in_the_order_of_slurm_conf() {
        let conf = "Name=gpu Type=t4 File=/dev/nvidia0\nName=gpu Type=a100 File=/dev/nvidia[1-2]";
        assert_eq!((minors(conf, "n1"), minors(conf, "n3")), (Some(vec![1, 2, 0]), None));
    }

    #[test]
    fn a_node_may_turn_detection_off_for_itself() {
        let conf = "NodeName=a AutoDetect=off\nAutoDetect=nvml\nName=gpu File=/dev/nvidia1";
        assert_eq!(["a", "b"].map(|node| listed(conf, node, String::new).unwrap().is_detected), [false, true]);
    }

    #[test]
    fn a_list_that_is_not_all_understood_is_not_used() {
        for conf in ["AutoDetect=nvml", "Name=gpu Count=2", "Name=gpu File=/dev/nvidia0,/dev/dri/card1"] {
            assert_eq!(minors(conf, "n1"), None, "{conf}");
        }
    }
}

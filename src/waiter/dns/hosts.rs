//! Looks up names in the hosts file. The file is read again whenever it changes, because some
//! systems add the master's entry while the waiter runs.

use std::cell::RefCell;
use std::hash::{DefaultHasher, Hasher};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::{fs, io};

use crate::common::config::read_text;

const MAX_FILE_BYTES: u64 = 16 << 20;

/// The file's inode, size, and ctime in seconds and nanoseconds.
type FileVersion = (u64, u64, i64, i64);

pub struct HostsFile {
    path: PathBuf,
    cache: RefCell<Option<(FileVersion, HostsTable)>>,
}

/// The file's text with an index, so that thousands of targets do not each scan megabytes at every
/// try.
pub struct HostsTable {
    text: String,
    /// The hash of each host name, and the offset of its line in `text`. Sorted.
    index: Vec<(u32, u32)>,
}

impl HostsFile {
    /// The file need not exist.
    pub fn new_optional(path: PathBuf) -> Self {
        Self {
            path,
            cache: RefCell::default(),
        }
    }

    pub fn open(path: PathBuf) -> io::Result<Self> {
        let file = Self::new_optional(path);
        file.reload_if_changed()?;
        Ok(file)
    }

    fn reload_if_changed(&self) -> io::Result<()> {
        let metadata = fs::metadata(&self.path)?;
        let version = (
            metadata.ino(),
            metadata.size(),
            metadata.ctime(),
            metadata.ctime_nsec(),
        );
        let mut cache = self.cache.borrow_mut();
        // A pipe can be read only once.
        let is_current = cache
            .as_ref()
            .is_some_and(|(cached_version, _)| *cached_version == version || !metadata.is_file());
        if !is_current {
            *cache = Some((
                version,
                HostsTable::new(read_text(&self.path, MAX_FILE_BYTES)?),
            ));
        }
        Ok(())
    }

    /// Returns the addresses of a lower-case `name`, IPv4 first. `localhost` is loopback even if
    /// the file has no entry for it (RFC 6761).
    pub fn get_addresses(&self, name: &str) -> Vec<IpAddr> {
        if self.reload_if_changed().is_err() {
            self.cache.take();
        }
        let addresses = match &*self.cache.borrow() {
            Some((_, table)) => table.find_addresses(name),
            None => Vec::new(),
        };
        if addresses.is_empty() && name == "localhost" {
            return vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        }
        addresses
    }
}

impl HostsTable {
    pub fn new(mut text: String) -> Self {
        text.make_ascii_lowercase();
        let mut index = Vec::new();
        let mut offset = 0;
        for line in text.split_inclusive('\n') {
            if let Some((_, names)) = parse_line(line) {
                index.extend(names.map(|name| (hash_name(name), offset)));
            }
            offset += line.len() as u32;
        }
        index.sort_unstable();
        index.dedup();
        Self { text, index }
    }

    /// Returns the addresses of a lower-case `name`, IPv4 first.
    pub fn find_addresses(&self, name: &str) -> Vec<IpAddr> {
        let name_hash = hash_name(name);
        let first_index = self.index.partition_point(|(hash, _)| *hash < name_hash);
        let (ipv4, ipv6): (Vec<IpAddr>, Vec<IpAddr>) = self.index[first_index..]
            .iter()
            .take_while(|(hash, _)| *hash == name_hash)
            .filter_map(|(_, offset)| {
                let (address, mut names) =
                    parse_line(self.text[*offset as usize..].lines().next()?)?;
                names
                    .any(|listed_name| listed_name == name)
                    .then_some(address)
            })
            .partition(IpAddr::is_ipv4);
        [ipv4, ipv6].concat()
    }
}

/// Returns a line's address and host names. Skips 0.0.0.0, which block lists use.
fn parse_line(line: &str) -> Option<(IpAddr, impl Iterator<Item = &str>)> {
    let mut fields = line.split('#').next()?.split_whitespace();
    let address: IpAddr = fields.next()?.parse().ok()?;
    if address.is_unspecified() {
        return None;
    }
    Some((address, fields.map(|name| name.trim_end_matches('.'))))
}

fn hash_name(name: &str) -> u32 {
    let mut hasher = DefaultHasher::new();
    hasher.write(name.as_bytes());
    hasher.finish() as u32
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn only_whole_names_outside_comments_match(
            ipv4: Ipv4Addr, ipv6: Ipv6Addr, name in "[a-z][a-z0-9_-]{0,9}", space in "[ \t]{1,3}",
        ) {
            prop_assume!(!ipv4.is_unspecified() && !ipv6.is_unspecified());
            let text = format!(
                "# 127.0.0.9 {name}\n127.0.0.9 {name}x x.{name} # {name}\n\
                 junk {name}\n0.0.0.0 {name}\n\n\
                 {space}{ipv6}{space}{name}\n{ipv4}{space}an.alias{space}{name}.{space}#note"
            );
            let addresses = HostsTable::new(text).find_addresses(&name);
            prop_assert_eq!(addresses, [IpAddr::from(ipv4), IpAddr::from(ipv6)]);
        }
    }
}

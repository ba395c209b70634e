//! Limits on the nesting depth and the parsed size of the objects that users can write.
//!
//! All namespaces share one operator, and one object that serde_json can't parse would fail the
//! whole list or watch that contains it. So objects are first read as [`RawObject`]s, which never
//! fail for their depth or size. One that exceeds a limit is *truncated* to its small fields, and
//! annotated with the reason. It can still be identified, watched and given a status.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::fmt;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::core::DynamicResourceScope;
use serde::de::{
    DeserializeOwned, DeserializeSeed, Error, IgnoredAny, MapAccess, SeqAccess, Visitor,
};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value, json};

const MIB: usize = 1 << 20;
/// serde_json fails at 128 levels, and a list or an AdmissionReview adds a few to the object's own.
pub const MAX_DEPTH: usize = 100;
pub const MAX_OBJECT_SIZE: usize = 16 * MIB;
/// A larger object counts towards [`NAMESPACE_QUOTA`]. A truncated object keeps at most this much.
pub const LARGE_OBJECT_SIZE: usize = 128 << 10;
/// The limit on the total size of one namespace's large objects of one kind.
pub const NAMESPACE_QUOTA: usize = 32 * MIB;

/// The bytes that each parsed value takes in addition to its text.
const VALUE_OVERHEAD: usize = 64;
/// The further bytes that each parsed map takes.
const MAP_OVERHEAD: usize = 576;
/// The levels of `metadata`, `spec` and `status` that truncation descends: down to one annotation.
const TRUNCATION_LEVELS: usize = 2;
/// Exists only in the operator's memory.
const TRUNCATION_ANNOTATION: &str = "internal.wait-for-master.io/unreadable";

/// Returns why the object was truncated, if it was. Its spec is then incomplete.
pub fn get_truncation_reason(metadata: &ObjectMeta) -> Option<&str> {
    let annotations = metadata.annotations.as_ref()?;
    annotations.get(TRUNCATION_ANNOTATION).map(String::as_str)
}

/// An object of any kind, as compact JSON text in which `metadata.managedFields` is null.
#[derive(Clone, Debug)]
pub struct RawObject {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// An estimate of the bytes that the object takes once it is parsed.
    pub size: usize,
    /// Has only `resourceVersion`, from which kube's watcher resumes.
    metadata: ObjectMeta,
    json: BoundedJson,
}

impl RawObject {
    pub fn parse(json: &str) -> serde_json::Result<Self> {
        serde_json::from_str(json)
    }

    /// Returns the object as a `K`, truncated if it exceeds a limit or does not match `K`.
    pub fn decode<K: DeserializeOwned>(&self) -> serde_json::Result<K> {
        self.decode_complete()
            .or_else(|reason| self.decode_truncated(&reason))
    }

    /// Returns the complete object as a `K`, or else the reason to truncate it.
    pub fn decode_complete<K: DeserializeOwned>(&self) -> Result<K, String> {
        let depth = self.json.depth;
        if depth > MAX_DEPTH {
            return Err(format!(
                "it is nested at least {depth} levels deep, and the operator's limit is {MAX_DEPTH}"
            ));
        }
        if self.size > MAX_OBJECT_SIZE {
            return Err(format!(
                "its size in memory is {} MiB, and the operator's limit is {} MiB",
                self.size.div_ceil(MIB),
                MAX_OBJECT_SIZE / MIB
            ));
        }
        let decoded = self.json.parse();
        decoded.map_err(|error| format!("it can't be read: {error}"))
    }

    /// Returns the object's small fields as a `K`, with `reason` for [`get_truncation_reason`].
    pub fn decode_truncated<K: DeserializeOwned>(&self, reason: &str) -> serde_json::Result<K> {
        let identity = json!({"metadata": {
            "namespace": self.namespace,
            "name": self.name,
            "uid": self.uid,
            "resourceVersion": self.metadata.resource_version,
            "annotations": {TRUNCATION_ANNOTATION: reason},
        }});
        let mut sections: BTreeMap<String, BoundedJson> = self.json.parse().unwrap_or_default();
        let mut truncated = json!({});
        for name in ["metadata", "spec", "status"] {
            let mut budget = LARGE_OBJECT_SIZE / 3;
            if let Some(section) = sections.remove(name)
                && let Some(section) = section.truncate(&mut budget, TRUNCATION_LEVELS)
            {
                truncated[name] = section;
            }
        }
        json_patch::merge(&mut truncated, &identity);
        // The small fields may not match `K` either.
        serde_json::from_value(truncated).or_else(|_| serde_json::from_value(identity))
    }
}

impl<'de> Deserialize<'de> for RawObject {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Header {
            metadata: Identity,
        }
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct Identity {
            namespace: String,
            name: String,
            uid: String,
            resource_version: Option<String>,
        }
        let json = BoundedJson::deserialize(deserializer)?;
        let Header { metadata } = json.parse().map_err(D::Error::custom)?;
        Ok(Self {
            namespace: metadata.namespace,
            name: metadata.name,
            uid: metadata.uid,
            size: json.estimate_size(),
            metadata: ObjectMeta {
                resource_version: metadata.resource_version,
                ..ObjectMeta::default()
            },
            json,
        })
    }
}

/// The dynamic type is the URL path of the objects' collection, which is all that a request needs.
impl kube::Resource for RawObject {
    type DynamicType = String;
    type Scope = DynamicResourceScope;

    fn url_path(path: &String, _namespace: Option<&str>) -> String {
        path.clone()
    }

    fn kind(_: &String) -> Cow<'_, str> {
        Cow::default()
    }

    fn group(_: &String) -> Cow<'_, str> {
        Cow::default()
    }

    fn version(_: &String) -> Cow<'_, str> {
        Cow::default()
    }

    fn plural(_: &String) -> Cow<'_, str> {
        Cow::default()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

/// Keeps one namespace's large objects from filling memory that all namespaces share.
#[derive(Default)]
pub struct ByteQuota {
    /// The size of each large object, by namespace and name.
    reservations: HashMap<String, HashMap<String, usize>>,
}

impl ByteQuota {
    /// Replaces the object's reservation with one of `size` bytes. Returns `false` if that would
    /// exceed [`NAMESPACE_QUOTA`].
    pub fn try_reserve(&mut self, namespace: &str, name: &str, size: usize) -> bool {
        self.release(namespace, name);
        // An object above `MAX_OBJECT_SIZE` is truncated in any case, and is then small.
        if size <= LARGE_OBJECT_SIZE || size > MAX_OBJECT_SIZE {
            return true;
        }
        let sizes = self.reservations.entry(namespace.to_owned()).or_default();
        let fits = sizes.values().sum::<usize>() + size <= NAMESPACE_QUOTA;
        if fits {
            sizes.insert(name.to_owned(), size);
        }
        fits
    }

    pub fn release(&mut self, namespace: &str, name: &str) {
        if let Some(sizes) = self.reservations.get_mut(namespace) {
            sizes.remove(name);
            if sizes.is_empty() {
                self.reservations.remove(namespace);
            }
        }
    }
}

/// Returns the truncation reason for an object that [`ByteQuota::try_reserve`] has rejected.
pub fn describe_exceeded_quota() -> String {
    format!(
        "this namespace's large objects of its kind pass the operator's limit of {} MiB in all; \
         delete some, then change or recreate this one",
        NAMESPACE_QUOTA / MIB
    )
}

/// The text of a JSON value, with `null` in place of all that is nested below [`MAX_DEPTH`].
///
/// It stays text because a `Value` can take a hundred times the memory.
#[derive(Clone, Debug, Default)]
struct BoundedJson {
    text: Vec<u8>,
    /// The depth of the original value, up to `MAX_DEPTH + 1`.
    depth: usize,
    /// The sum of [`VALUE_OVERHEAD`] and [`MAP_OVERHEAD`] for all that the value contains.
    overhead: usize,
}

impl BoundedJson {
    fn estimate_size(&self) -> usize {
        self.text.len() + VALUE_OVERHEAD + self.overhead
    }

    fn parse<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        serde_json::from_slice(&self.text)
    }

    /// Returns the value if it fits `budget`, from which its size is subtracted. Of a larger map,
    /// returns the smallest fields that fit, descending at most `levels` maps.
    fn truncate(&self, budget: &mut usize, levels: usize) -> Option<Value> {
        if self.estimate_size() <= *budget && self.depth < MAX_DEPTH / 2 {
            *budget -= self.estimate_size();
            return self.parse().ok();
        }
        let levels = levels.checked_sub(1)?;
        let mut fields = Vec::from_iter(self.parse::<BTreeMap<String, Self>>().ok()?);
        fields.sort_by_key(|(name, value)| name.len() + value.text.len());
        *budget = budget.checked_sub(VALUE_OVERHEAD + MAP_OVERHEAD)?;
        let mut truncated = Map::new();
        for (name, value) in fields {
            let Some(remaining) = budget.checked_sub(name.len()) else {
                break;
            };
            *budget = remaining;
            if let Some(value) = value.truncate(budget, levels) {
                truncated.insert(name, value);
            }
        }
        Some(truncated.into())
    }

    /// Ends a list or map, each of whose elements was written with a trailing comma.
    fn close_container(&mut self, bracket: u8) {
        self.text.pop_if(|last| *last == b',');
        self.text.push(bracket);
    }
}

impl<'de> Deserialize<'de> for BoundedJson {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut output = Self::default();
        deserializer.deserialize_any(JsonCopier {
            output: &mut output,
            depth: 0,
            is_metadata: false,
        })?;
        output.text.shrink_to_fit();
        Ok(output)
    }
}

/// Appends the value that it visits to `output`. What it leaves out is read as `IgnoredAny`, which
/// serde_json skips without recursion, and therefore at any depth.
struct JsonCopier<'a> {
    output: &'a mut BoundedJson,
    /// The number of lists and maps around the value.
    depth: usize,
    /// Whether the value is the top-level field `metadata`.
    is_metadata: bool,
}

impl JsonCopier<'_> {
    fn write_scalar<E: Error>(self, value: impl Serialize) -> Result<(), E> {
        serde_json::to_writer(&mut self.output.text, &value).map_err(E::custom)
    }

    /// Begins a list or map. Returns `false`, and writes `null`, if it is nested too deeply.
    fn open_container(&mut self, bracket: u8) -> bool {
        self.output.depth = self.output.depth.max(self.depth + 1);
        if self.depth == MAX_DEPTH {
            self.output.text.extend(b"null");
            return false;
        }
        self.output.text.push(bracket);
        true
    }

    fn create_child(&mut self, is_metadata: bool) -> JsonCopier<'_> {
        JsonCopier {
            output: self.output,
            depth: self.depth + 1,
            is_metadata,
        }
    }

    fn finish_element(&mut self) {
        self.output.text.push(b',');
        self.output.overhead += VALUE_OVERHEAD;
    }
}

impl<'de> DeserializeSeed<'de> for JsonCopier<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for JsonCopier<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any JSON value")
    }

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        self.write_scalar(())
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<(), E> {
        self.write_scalar(value)
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<(), E> {
        self.write_scalar(value)
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<(), E> {
        self.write_scalar(value)
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<(), E> {
        self.write_scalar(value)
    }

    fn visit_str<E: Error>(self, value: &str) -> Result<(), E> {
        self.write_scalar(value)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<(), A::Error> {
        if !self.open_container(b'[') {
            return IgnoredAny.visit_seq(list).map(drop);
        }
        while list.next_element_seed(self.create_child(false))?.is_some() {
            self.finish_element();
        }
        self.output.close_container(b']');
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<(), A::Error> {
        if !self.open_container(b'{') {
            return IgnoredAny.visit_map(map).map(drop);
        }
        self.output.overhead += MAP_OVERHEAD;
        let mut key_start = self.output.text.len();
        while map.next_key_seed(self.create_child(false))?.is_some() {
            let key = &self.output.text[key_start..];
            let is_metadata = self.depth == 0 && key == br#""metadata""#;
            let is_managed_fields = self.is_metadata && key == br#""managedFields""#;
            self.output.text.push(b':');
            if is_managed_fields {
                map.next_value::<IgnoredAny>()?;
                self.output.text.extend(b"null");
            } else {
                map.next_value_seed(self.create_child(is_metadata))?;
            }
            self.finish_element();
            key_start = self.output.text.len();
        }
        self.output.close_container(b'}');
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use kube::api::DynamicObject;

    use super::*;
    use crate::operator::k8s::pod::Pod;

    fn nest_maps(levels: usize) -> String {
        format!("{}1{}", r#"{"a":"#.repeat(levels), "}".repeat(levels))
    }

    fn build_object(extra_metadata: &str, template: &str) -> RawObject {
        let metadata = format!(r#"{{"name":"n","labels":{{"a":"b"}}{extra_metadata}}}"#);
        let spec = format!(r#"{{"suspend":true,"roles":[{template}]}}"#);
        let json = format!(r#"{{"metadata":{metadata},"spec":{spec},"status":{{"phase":"P"}}}}"#);
        RawObject::parse(&json).unwrap()
    }

    #[test]
    fn object_over_a_limit_keeps_its_small_fields_and_names_the_limit() {
        let many_maps = format!("[{}{{}}]", r#"{"a":1},"#.repeat(30_000));
        for (template, expected) in [
            (nest_maps(MAX_DEPTH - 3), None),
            (format!("{:?}", "[{\"\\".repeat(100_000)), None),
            (nest_maps(MAX_DEPTH - 2), Some("at least 101 levels deep")),
            (nest_maps(100_000), Some("limit is 100")),
            ("[".repeat(500) + &"]".repeat(500), Some("limit is 100")),
            (many_maps, Some("limit is 16 MiB")),
        ] {
            let object: DynamicObject = build_object("", &template).decode().unwrap();
            let reason = get_truncation_reason(&object.metadata);
            assert_eq!(reason.is_some(), expected.is_some(), "{reason:?}");
            let reason = reason.unwrap_or_default();
            assert!(reason.contains(expected.unwrap_or_default()), "{reason}");
            assert_eq!(object.data["spec"]["roles"].is_null(), expected.is_some());
            assert_eq!(object.data["spec"]["suspend"], true);
            assert_eq!(object.data["status"]["phase"], "P");
            assert_eq!(object.metadata.labels.unwrap()["a"], "b");
        }
    }

    #[test]
    fn managed_fields_count_towards_no_limit() {
        let fields = format!(r#","managedFields":[{{"fieldsV1":{}}}]"#, nest_maps(5000));
        let object: DynamicObject = build_object(&fields, "1").decode_complete().unwrap();
        assert_eq!(object.metadata.managed_fields, None);
    }

    /// Fails if a dependency enables serde_json's feature `raw_value` or `arbitrary_precision`.
    /// Each reserves a key, which any user could then put into an object.
    #[test]
    fn keys_and_values_are_decoded_unchanged() {
        let (raw_key, number_key) = (
            "$serde_json::private::RawValue",
            "$serde_json::private::Number",
        );
        let expected = json!([
            {raw_key: "[1]"},
            {number_key: "1"},
            {"metadata": {"managedFields": [1]}, "\",": ","},
            [null, true, -1, u64::MAX, 0.5, "é\n\\", [], {}],
        ]);
        let object = build_object("", &expected.to_string());
        let object: Value = object.decode_complete().unwrap();
        assert_eq!(object["spec"]["roles"][0], expected);
    }

    #[test]
    fn truncation_keeps_a_small_annotation_and_drops_a_large_one() {
        let large = "x".repeat(LARGE_OBJECT_SIZE);
        let object = build_object(&format!(r#","annotations":{{"a":"{large}","b":"c"}}"#), "1");
        let pod: Pod = object.decode_truncated("reason").unwrap();
        assert_eq!(
            (pod.annotation("a"), pod.annotation("b")),
            (None, Some("c"))
        );
    }

    #[test]
    fn object_that_does_not_match_its_type_keeps_its_name() {
        let raw = RawObject::parse(r#"{"metadata":{"name":"n"},"spec":{"hostname":1}}"#).unwrap();
        let pod: Pod = raw.decode().unwrap();
        assert_eq!(pod.name(), "n");
        let reason = get_truncation_reason(&pod.metadata).unwrap();
        assert!(reason.contains("can't be read"));
    }

    #[test]
    fn exhausted_quota_rejects_only_large_objects_of_its_namespace() {
        let (mut quota, half) = (ByteQuota::default(), NAMESPACE_QUOTA / 2);
        assert!(quota.try_reserve("a", "1", half) && quota.try_reserve("a", "2", half));
        assert!(!quota.try_reserve("a", "3", LARGE_OBJECT_SIZE + 1));
        assert!(quota.try_reserve("a", "2", half));
        assert!(quota.try_reserve("a", "small", LARGE_OBJECT_SIZE));
        assert!(quota.try_reserve("b", "1", half));
        quota.release("a", "1");
        assert!(quota.try_reserve("a", "3", half));
    }
}

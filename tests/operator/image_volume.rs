//! `imageVolume`: an image volume provides the waiter's binary, and no installer runs.

use serde_json::{Value, json};

use crate::harness::{
    INDEXED, InjectOutput, build_worker, build_workload, get_items, run_inject_with,
};

const INSTALLER: &str = "wait-for-master-install";
const VOLUME: &str = "wait-for-master-image";
const TRAINER: &str = "container: {command: [train]}";
const WRAP: (&str, &str) = ("wrap", "true");

fn inject(config: &[(&str, &str)], object: &Value) -> InjectOutput {
    let config = [config, &[("imageVolume", "true")]].concat();
    run_inject_with(&config, "", std::slice::from_ref(object))
}

/// Removes the item with this name from `list`, and returns it.
fn remove_named(list: &mut Value, name: &str) -> Option<Value> {
    let list = list.as_array_mut()?;
    let index = list.iter().position(|item| item["name"] == name)?;
    Some(list.remove(index))
}

#[test]
fn volume_replaces_the_installer_in_every_mode_and_nothing_else_changes() {
    let job = build_workload("Job", INDEXED, &format!("{{{TRAINER}}}"));
    for (setting, waiter_list) in [
        (("prepull", "true"), "initContainers"),
        (("sidecar", "true"), "initContainers"),
        (("barrier", "true"), "initContainers"),
        (WRAP, "containers"),
        (("max-restarts", "3"), "containers"),
    ] {
        let config = [setting, ("imagePullPolicy", "Never")];
        let mut expected = run_inject_with(&config, "", std::slice::from_ref(&job)).pod;
        assert!(remove_named(&mut expected["spec"]["initContainers"], INSTALLER).is_some());
        let spec = expected["spec"].as_object_mut().unwrap();
        spec.retain(|_, value| *value != json!([]));

        let mut pod = inject(&config, &job).pod;
        assert_eq!(inject(&config, &pod).pod, pod, "{setting:?}");
        assert_eq!(
            remove_named(&mut pod["spec"]["volumes"], VOLUME),
            Some(
                json!({"name": VOLUME, "image": {"reference": "waiter:1", "pullPolicy": "Never"}})
            ),
            "{setting:?}"
        );
        let waiter = &mut pod["spec"][waiter_list][0];
        assert_eq!(waiter["command"][0], "/run/rendezvous/.bin/wait-for-master");
        assert_eq!(
            remove_named(&mut waiter["volumeMounts"], VOLUME),
            Some(json!({"name": VOLUME, "mountPath": "/run/rendezvous/.bin", "readOnly": true}))
        );
        assert_eq!(pod, expected, "{setting:?}");
    }
}

#[test]
fn pod_without_an_installer_is_unchanged_by_the_setting() {
    let job = [build_workload("Job", INDEXED, &format!("{{{TRAINER}}}"))];
    for (setting, arguments) in [(("prepull", "false"), "--index 1"), (WRAP, "--index 0")] {
        let expected = run_inject_with(&[setting], arguments, &job);
        let result = run_inject_with(&[setting, ("imageVolume", "true")], arguments, &job);
        assert!(expected.record().is_object(), "{expected:?}");
        assert_eq!(result.pod, expected.pod);
    }
}

#[test]
fn sandboxed_runtime_class_or_conflicting_volume_name_keeps_the_installer() {
    for (spec, has_installer) in [
        ("runtimeClassName: gvisor", true),
        ("runtimeClassName: kata-qemu-nvidia-gpu", true),
        (
            "volumes: [{name: wait-for-master-image, emptyDir: {}}]",
            true,
        ),
        ("runtimeClassName: nvidia", false),
        ("runtimeClassName: crun", false),
    ] {
        let result = inject(&[], &build_worker(&format!("{{spec: {{{spec}}}}}")));
        let mut volumes = get_items(&result.pod["spec"]["volumes"]).iter();
        let has_image_volume = volumes.any(|volume| volume["image"].is_object());
        assert_eq!(
            result.init_names().contains(INSTALLER),
            has_installer,
            "{spec}"
        );
        assert_eq!(has_image_volume, !has_installer, "{spec}");
    }
}

#[test]
fn wrapped_pod_keeps_the_installer_if_its_qos_class_depends_on_the_replaced_wait_loop() {
    let wait_loop = "{name: init-pytorch, args: [nslookup], resources: {requests: {cpu: 50m}}}";
    for (resources, expected_names) in [
        ("{}", INSTALLER),
        ("{limits: {cpu: 1, memory: 1Gi}}", INSTALLER),
        ("{requests: {cpu: 1}}", ""),
    ] {
        let pod = build_worker(&format!(
            "{{container: {{command: [train], resources: {resources}}}, spec: {{initContainers: [{wait_loop}]}}}}"
        ));
        assert_eq!(
            inject(&[WRAP], &pod).init_names(),
            expected_names,
            "{resources}"
        );
    }
}

#[test]
fn copy_without_annotations_is_recognized_as_injected() {
    for config in [&[WRAP][..], &[]] {
        let mut copy = inject(config, &build_worker(&format!("{{{TRAINER}}}"))).pod;
        copy["metadata"]["annotations"] = json!({"wait-for-master.io/master": "m"});
        let result = inject(config, &copy);
        assert_eq!(result.pod, copy);
        assert_eq!(result.log, "");
    }
}

#[test]
fn reinvocation_moves_the_waiter_before_a_mesh_init_container() {
    let mut pod = inject(&[], &build_worker("{}")).pod;
    let init_containers = pod["spec"]["initContainers"].as_array_mut().unwrap();
    init_containers.insert(0, json!({"name": "istio-init"}));
    assert_eq!(inject(&[], &pod).init_names(), "wait-for-master istio-init");
}

"""Builds a kustomization without kustomize. It follows only what shapes names, commands and resources."""

import json

import jsonpatch
import yaml


def build(folder, objects=()):
    kustomization = yaml.safe_load((folder / "kustomization.yaml").read_text())
    objects = list(objects)
    for name in kustomization.get("resources", ()):
        path = folder / name
        objects += build(path) if path.is_dir() else yaml.safe_load_all(path.read_text())
    for name in kustomization.get("components", ()):
        objects = build(folder / name, objects)
    for patch in kustomization.get("patches", ()):
        operations = yaml.safe_load(patch.get("patch") or (folder / patch["path"]).read_text())
        for target in find(objects, **patch["target"]):
            jsonpatch.apply_patch(target, json.dumps(operations), in_place=True)
    for one in objects:
        one["metadata"]["name"] = kustomization.get("namePrefix", "") + one["metadata"]["name"]
    return objects


def find(objects, kind, name=None):
    return [one for one in objects if one["kind"] == kind and name in (None, one["metadata"]["name"])]

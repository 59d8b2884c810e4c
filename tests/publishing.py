"""Helpers that publish small fake results, for the tests of each storage."""

from mrkmeans.drivers.output_directory import OutputDirectory, PartFiles


def create_result_files(version):
    """Return file contents by name. Versions of equal length give the same names and sizes."""
    names = "centers.csv", "model.json", "labels/labels-0.csv", "labels/labels-1.csv"
    return {name: f"{version} {name}\n".encode() for name in names}


def publish_result(storage, output, version, job_directory, scratch_directory):
    """Publish the result `version` to `output`, staging its label parts in the remote `job_directory`."""
    files = {}
    for name, content in create_result_files(version).items():
        files[name] = scratch_directory / name.rpartition("/")[2]
        files[name].write_bytes(content)
    parts = {name.removeprefix("labels/"): files.pop(name) for name in list(files) if "/" in name}
    output_directory = OutputDirectory(output, storage, "fit")
    with output_directory.acquire_lease():
        storage.put_files(parts, f"{job_directory}/{version}")
        output_directory.publish_files(files, PartFiles(f"{job_directory}/{version}"))
        output_directory.remove_work_directory()


def create_size_only_manifest(version):
    """Return the manifest that version 0.1.0 wrote for a remote output directory."""
    files = {name: [str(len(content))] for name, content in create_result_files(version).items() if "/" not in name}
    return {"command": "fit", "owner": None, "files": {**files, "labels": ["*"]}}

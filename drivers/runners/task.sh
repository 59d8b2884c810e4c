#!/bin/sh
# Runs each task on a cluster, with the shipped code on its path. Hadoop reports a failure only as an exit
# status, so the end of a failed task's standard error is saved where the driver can read it.

# Fails if the node cannot execute the runtime. cluster.py recognizes the message by its prefix.
check_runtime() {
    [ -n "$MRKMEANS_RUNTIME" ] || return 0
    read -r runtime_architecture min_glibc <"$MRKMEANS_RUNTIME/mrkmeans-runtime" || return
    node_architecture=$(uname -m)
    node_glibc=$(getconf GNU_LIBC_VERSION 2>/dev/null)
    if [ "$node_architecture" != "$runtime_architecture" ]; then
        platform=linux-$node_architecture
        [ "$node_architecture" = x86_64 ] && platform=linux-64
        echo "mrkmeans: The runtime is for $runtime_architecture, but a node is $node_architecture." \
            "Run \`mrkmeans build-runtime --platform $platform -o FILE\`, and pass --runtime FILE." >&2
        return 1
    fi
    if [ "$(echo "${node_glibc:-0.0}" | cut -d. -f2)" -lt "${min_glibc#2.}" ]; then
        echo "mrkmeans: The runtime needs glibc $min_glibc or later, but a node has ${node_glibc:-no glibc}." \
            "Use newer nodes, or install Python 3.15, NumPy, SciPy and pyarrow on them and pass --python-bin." >&2
        return 1
    fi
}

if [ -n "$MRKMEANS_RUNTIME" ]; then # the node's settings are for another interpreter
    unset PYTHONHOME PYTHONPATH
    # ORC timestamps need the time zone database, which Python would look for where it was built.
    export PYTHONNOUSERSITE=1 PYTHONTZPATH="$PWD/$MRKMEANS_RUNTIME/share/zoneinfo" TZDIR="$PWD/$MRKMEANS_RUNTIME/share/zoneinfo"
fi
export PYTHONPATH="$PWD/mrkmeans.zip${PYTHONPATH:+:$PYTHONPATH}"
export SETUPTOOLS_USE_DISTUTILS=stdlib
# Some clusters limit a container's address space. Arrow's default allocator reserves a gigabyte of it, and malloc and
# BLAS reserve more for each of the node's cores. The job's JVM options come last, so that they override the site's.
export ARROW_DEFAULT_MEMORY_POOL=system MALLOC_ARENA_MAX=2 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1
export HADOOP_CLIENT_OPTS="$HADOOP_CLIENT_OPTS $mrkmeans_child_java_opts"
log=task-$$.log
{ { { check_runtime && "$@"; } 2>&1 1>&3 3>&-; echo $? >"$log.status"; } | tee "$log" >&2; } 3>&1
status=$(cat "$log.status")
if [ "$status" != 0 ]; then
    PATH="${HADOOP_HOME:+$HADOOP_HOME/bin:}$PATH${HADOOP_COMMON_HOME:+:$HADOOP_COMMON_HOME/bin}"
    echo "The task exited with status $status." >>"$log"
    tail -n 100 "$log" |
        hadoop fs -Dfs.permissions.umask-mode=077 -put -f -d - "$MRKMEANS_ERRORS-$mapreduce_task_attempt_id" >&2
fi
exit "$status"

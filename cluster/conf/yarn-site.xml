<?xml version="1.0"?>
<configuration>
  <property><name>yarn.resourcemanager.hostname</name><value>localhost</value></property>
  <property><name>yarn.nodemanager.hostname</name><value>localhost</value></property>
  <property><name>yarn.nodemanager.aux-services</name><value>mapreduce_shuffle</value></property>
  <property>
    <name>yarn.application.classpath</name>
    <value>$HADOOP_HOME/lib/*,$HADOOP_CONF_DIR</value>
  </property>
  <property>
    <name>yarn.nodemanager.env-whitelist</name>
    <value>JAVA_HOME,HADOOP_HOME,HADOOP_CONF_DIR,MRKMEANS_CLUSTER_DIR,LANG,TZ</value>
  </property>
  <!-- Tasks find the python3 that cluster/run found. The list above cannot do this: bash always sets a PATH. -->
  <property><name>yarn.nodemanager.force.path</name><value>${env.PATH}</value></property>

  <!-- The two NodeManagers share a machine, so each takes free ports and a directory of its own. -->
  <property><name>yarn.nodemanager.localizer.address</name><value>localhost:0</value></property>
  <property><name>yarn.nodemanager.webapp.address</name><value>localhost:0</value></property>
  <property>
    <name>yarn.nodemanager.local-dirs</name>
    <value>${hadoop.tmp.dir}/nodemanager-${env.MRKMEANS_NODE}</value>
  </property>

  <!-- Each runs two containers of up to 4 GB: in all, an application master and three tasks. -->
  <property><name>yarn.nodemanager.resource.cpu-vcores</name><value>2</value></property>
  <property><name>yarn.nodemanager.resource.memory-mb</name><value>8192</value></property>
  <property><name>yarn.scheduler.minimum-allocation-mb</name><value>256</value></property>
  <property><name>yarn.scheduler.maximum-allocation-mb</name><value>4096</value></property>

  <!-- A container is killed if it exceeds its memory limit, or has five times as much address space, as on EMR. -->
  <property><name>yarn.nodemanager.pmem-check-enabled</name><value>true</value></property>
  <property><name>yarn.nodemanager.vmem-check-enabled</name><value>true</value></property>
  <property><name>yarn.nodemanager.vmem-pmem-ratio</name><value>5</value></property>
  <property><name>yarn.nodemanager.container-monitor.interval-ms</name><value>1000</value></property>
  <!-- `true` would leave those checks to cgroups, which are not set up here. -->
  <property><name>yarn.nodemanager.resource.memory.enforced</name><value>false</value></property>

  <!-- A nearly full disk does not mark a node unhealthy. -->
  <property><name>yarn.nodemanager.disk-health-checker.enable</name><value>false</value></property>

  <!-- A dead NodeManager is marked lost within seconds. The defaults are ten minutes and three. -->
  <property><name>yarn.nm.liveness-monitor.expiry-interval-ms</name><value>15000</value></property>
  <property><name>yarn.client.nodemanager-connect.max-wait-ms</name><value>2000</value></property>
  <property><name>yarn.client.nodemanager-connect.retry-interval-ms</name><value>500</value></property>

  <property><name>yarn.resourcemanager.nodemanagers.heartbeat-interval-ms</name><value>100</value></property>
  <property><name>yarn.resourcemanager.connect.retry-interval.ms</name><value>200</value></property>

  <!-- `yarn logs` reads the copies on HDFS; the plain files stay too. -->
  <property><name>yarn.log-aggregation-enable</name><value>true</value></property>
  <property><name>yarn.log-aggregation.enable-local-cleanup</name><value>false</value></property>
  <property>
    <name>yarn.nodemanager.log-dirs</name>
    <value>${env.MRKMEANS_CLUSTER_DIR}/logs/userlogs/node-${env.MRKMEANS_NODE}</value>
  </property>
</configuration>

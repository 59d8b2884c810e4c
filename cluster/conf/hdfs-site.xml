<?xml version="1.0"?>
<configuration>
  <!-- The two DataNodes share a machine, so each takes free ports and a directory of its own, and a block has one copy. -->
  <property><name>dfs.datanode.address</name><value>localhost:0</value></property>
  <property><name>dfs.datanode.ipc.address</name><value>localhost:0</value></property>
  <property><name>dfs.datanode.http.address</name><value>localhost:0</value></property>
  <property>
    <name>dfs.datanode.data.dir</name>
    <value>file://${hadoop.tmp.dir}/datanode-${env.MRKMEANS_NODE}</value>
  </property>
  <property><name>dfs.replication</name><value>1</value></property>

  <property><name>dfs.heartbeat.interval</name><value>1s</value></property>
  <property><name>dfs.namenode.safemode.extension</name><value>0</value></property>

  <!-- Closing a file waits for the DataNode's report, by default in steps from 400 ms up. -->
  <property>
    <name>dfs.client.block.write.locateFollowingBlock.initial.delay.ms</name>
    <value>20</value>
  </property>
  <property><name>dfs.client.block.write.locateFollowingBlock.retries</name><value>10</value></property>
</configuration>

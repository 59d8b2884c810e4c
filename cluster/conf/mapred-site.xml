<?xml version="1.0"?>
<configuration>
  <property><name>mapreduce.framework.name</name><value>yarn</value></property>
  <property>
    <name>mapreduce.application.classpath</name>
    <value>$HADOOP_HOME/lib/*,$HADOOP_CONF_DIR</value>
  </property>
  <property><name>mapreduce.jobhistory.address</name><value>localhost:10020</value></property>

  <!-- Each NodeManager serves its map outputs on a free port. -->
  <property><name>mapreduce.shuffle.port</name><value>0</value></property>
  <!-- A reducer would try a dead NodeManager for three minutes. -->
  <property><name>mapreduce.reduce.shuffle.connect.timeout</name><value>5000</value></property>

  <!-- Streaming's own search for its jar fails when the real path holds a space. -->
  <property>
    <name>stream.shipped.hadoopstreaming</name>
    <value>${env.HADOOP_STREAMING_JAR}</value>
  </property>

  <!-- Set as the administrator's options, which a job's own add to and do not replace. -->
  <!-- The jars come first: the class archive is used only if the class path starts with them. -->
  <property>
    <name>cluster.java.opts</name>
    <value>@$HADOOP_HOME/jvm.options -cp $HADOOP_HOME/lib/*:$CLASSPATH</value>
  </property>
  <property>
    <name>yarn.app.mapreduce.am.admin-command-opts</name>
    <value>${cluster.java.opts}</value>
  </property>
  <property><name>mapreduce.admin.map.child.java.opts</name><value>${cluster.java.opts}</value></property>
  <property><name>mapreduce.admin.reduce.child.java.opts</name><value>${cluster.java.opts}</value></property>
</configuration>

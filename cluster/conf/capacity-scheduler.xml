<?xml version="1.0"?>
<configuration>
  <property><name>yarn.scheduler.capacity.root.queues</name><value>default</value></property>
  <property><name>yarn.scheduler.capacity.root.default.capacity</name><value>100</value></property>

  <!-- Count cores as well as memory, so that small containers do not overload the machine. -->
  <property>
    <name>yarn.scheduler.capacity.resource-calculator</name>
    <value>org.apache.hadoop.yarn.util.resource.DominantResourceCalculator</value>
  </property>

  <!-- A master keeps running for five seconds after its job, and must not delay the next one. -->
  <property><name>yarn.scheduler.capacity.maximum-am-resource-percent</name><value>0.75</value></property>
</configuration>

<?xml version="1.0" encoding="UTF-8"?>
<!-- Builds nothing: its dependencies are the jars of a Hadoop installation, which `run` copies. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>mrkmeans</groupId>
  <artifactId>practice-cluster</artifactId>
  <version>1</version>
  <packaging>pom</packaging>

  <properties>
    <hadoop.version>3.5.0</hadoop.version>
    <streaming.version>3.4.2</streaming.version>
  </properties>

  <dependencies>
    <!-- Only for what it depends on: the HDFS, YARN and MapReduce daemons. -->
    <dependency>
      <groupId>org.apache.hadoop</groupId>
      <artifactId>hadoop-minicluster</artifactId>
      <version>${hadoop.version}</version>
    </dependency>
    <dependency>
      <groupId>org.apache.hadoop</groupId>
      <artifactId>hadoop-streaming</artifactId>
      <version>${streaming.version}</version>
      <exclusions>
        <exclusion>
          <groupId>*</groupId>
          <artifactId>*</artifactId>
        </exclusion>
      </exclusions>
    </dependency>
  </dependencies>

  <build>
    <plugins>
      <plugin>
        <artifactId>maven-dependency-plugin</artifactId>
        <version>3.11.0</version>
        <configuration>
          <excludeClassifiers>tests</excludeClassifiers>
        </configuration>
      </plugin>
    </plugins>
  </build>
</project>

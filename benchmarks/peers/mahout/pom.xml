<?xml version="1.0" encoding="UTF-8"?>
<!-- This POM builds no artifact. It lists the dependencies of Mahout's k-means that Hadoop does not provide. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>mrkmeans</groupId>
  <artifactId>mahout-peer</artifactId>
  <version>1</version>
  <packaging>pom</packaging>

  <dependencies>
    <dependency>
      <groupId>org.apache.mahout</groupId>
      <artifactId>mahout-mr</artifactId>
      <version>0.13.0</version>
      <exclusions>
        <!-- Hadoop provides newer versions of these libraries. -->
        <exclusion><groupId>org.apache.hadoop</groupId><artifactId>*</artifactId></exclusion>
        <exclusion><groupId>org.apache.commons</groupId><artifactId>*</artifactId></exclusion>
        <exclusion><groupId>com.google.guava</groupId><artifactId>*</artifactId></exclusion>
        <exclusion><groupId>com.fasterxml.jackson.core</groupId><artifactId>*</artifactId></exclusion>
        <exclusion><groupId>commons-cli</groupId><artifactId>*</artifactId></exclusion>
        <exclusion><groupId>org.slf4j</groupId><artifactId>*</artifactId></exclusion>
        <!-- k-means does not use these libraries, and every jar is uploaded once per job. -->
        <exclusion><groupId>org.apache.lucene</groupId><artifactId>*</artifactId></exclusion>
        <exclusion><groupId>org.apache.solr</groupId><artifactId>*</artifactId></exclusion>
        <exclusion><groupId>com.thoughtworks.xstream</groupId><artifactId>*</artifactId></exclusion>
      </exclusions>
    </dependency>
    <!-- Mahout expects Hadoop to provide this library, as Hadoop 2 did. -->
    <dependency>
      <groupId>org.codehaus.jackson</groupId>
      <artifactId>jackson-mapper-asl</artifactId>
      <version>1.9.13</version>
    </dependency>
  </dependencies>

  <build>
    <plugins>
      <plugin>
        <artifactId>maven-dependency-plugin</artifactId>
        <version>3.6.1</version>
      </plugin>
    </plugins>
  </build>
</project>

<?xml version="1.0" encoding="UTF-8"?>
<!-- Lists the jars that make up a RocketMQ server, for machines without a container engine. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>onceward</groupId>
  <artifactId>rocketmq-server</artifactId>
  <version>1</version>
  <properties>
    <rocketmq.version>5.5.0</rocketmq.version>
  </properties>
  <repositories>
    <!-- RocketMQ's own poms name a snapshot repository with this id. No release needs it. -->
    <repository>
      <id>apache.snapshots</id>
      <url>file:///nonexistent</url>
      <releases><enabled>false</enabled></releases>
      <snapshots><enabled>false</enabled></snapshots>
    </repository>
  </repositories>
  <dependencies>
    <dependency>
      <groupId>org.apache.rocketmq</groupId>
      <artifactId>rocketmq-namesrv</artifactId>
      <version>${rocketmq.version}</version>
    </dependency>
    <dependency>
      <groupId>org.apache.rocketmq</groupId>
      <artifactId>rocketmq-proxy</artifactId>
      <version>${rocketmq.version}</version>
    </dependency>
    <dependency>
      <groupId>org.apache.rocketmq</groupId>
      <artifactId>rocketmq-tools</artifactId>
      <version>${rocketmq.version}</version>
    </dependency>
  </dependencies>
</project>
